"""Brings a signal to all ranks after one and the same update, so that they can still save."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path

from samestep.scripts.state import ScriptRun

#: Names the file in which the launcher posts a signal's number.
POSTED = "SAMESTEP_SCRIPT_SIGNAL"
_PATIENCE = 3.0  # seconds, after which the ranks are not training, or too slowly


class SignalPost:
    """The launcher's side. With no `path`, each signal is due at once."""

    def __init__(self, path: str | None) -> None:
        self._path = None if path is None else Path(path)
        self._waiting: list[int] = []
        self._deadline = 0.0

    def add(self, number: int) -> None:
        self._deadline = 0.0  # a second signal does not wait
        if self._path is not None and not self._waiting:
            self._path.write_text(str(number))
            self._deadline = time.monotonic() + _PATIENCE
        self._waiting.append(number)

    def overdue(self) -> list[int]:
        """The signals that the launcher is to send itself."""
        if self._deadline and self._path is not None and not self._path.exists():
            self._waiting, self._deadline = [], 0.0  # the ranks have raised it
        if not self._waiting or time.monotonic() < self._deadline:
            return []
        if self._path is not None:
            self._path.unlink(missing_ok=True)
        due, self._waiting, self._deadline = self._waiting, [], 0.0
        return due


def raise_if_due(run: ScriptRun) -> None:
    """After an update. No rank can end the next one before rank 0 has named that."""
    if (posted := os.environ.get(POSTED)) is None:
        return
    due = f"{posted}-at-{run.updates}"
    if os.path.exists(due):
        if run.backend.rank == 0:
            with run.working():
                Path(posted).unlink(missing_ok=True)
        signal.raise_signal(int(Path(due).read_text()))
    elif run.backend.rank == 0 and os.path.exists(posted):
        with contextlib.suppress(FileNotFoundError), run.working():
            if number := Path(posted).read_text():
                Path(draft := f"{posted}-draft").write_text(number)
                os.rename(draft, f"{posted}-at-{run.updates + 1}")
