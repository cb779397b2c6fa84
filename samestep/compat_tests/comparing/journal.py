"""Undoes what a script does to files, so that the user's stay and every run finds the same ones."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

_DOWNLOAD = 2**20  # bytes. If a script makes more before it trains, the next run is to find them.
_WRITING = os.O_WRONLY | os.O_RDWR
_DEVICES, _CACHES = ("/dev/", "/proc/"), ("/.cache/", "/__pycache__/")


class Journal:
    """Notes each path before Python changes it, with a copy of any file that is there.

    Attributes:
        has_trained: the script has made an update.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._ignored = folder / "journal", (str(folder), *_DEVICES)
        self._seen: set[str] = set()
        self._pid, self.has_trained = os.getpid(), False

    def start(self) -> None:
        """For the rest of the process."""
        self._folder.mkdir(exist_ok=True)
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if (
            (event == "open" and args[2] & _WRITING)
            or event in ("os.mkdir", "os.truncate")
            or (event in ("os.remove", "os.rmdir") and args[1] in (None, -1))
        ):
            self.note(args[0])
        elif event in ("os.link", "os.symlink"):
            self.note(args[1])
        elif event in ("os.rename", "shutil.rmtree"):
            source, target = (*args[: 1 + (event == "os.rename")], None)[:2]
            inside = Path(os.fsdecode(source)).rglob("*") if os.path.isdir(source) else ()
            for path in (source, *inside):
                self.note(path)
                if target is not None:
                    self.note(os.path.join(target, os.path.relpath(path, source)))

    def note(self, given: Any) -> None:
        if not isinstance(given, str | bytes | os.PathLike) or os.getpid() != self._pid:
            return
        path = os.path.abspath(os.fsdecode(given))
        if path in self._seen or path.startswith(self._ignored) or any(c in path for c in _CACHES):
            return
        self._seen.add(path)
        was: Any = "folder" if os.path.isdir(path) else "other" if os.path.lexists(path) else None
        if os.path.isfile(path):
            shutil.copy2(path, self._folder / (was := f"copy-{len(self._seen)}"))
        with (self._folder / "entries").open("a") as entries:
            print(json.dumps([path, was, self.has_trained]), file=entries)

    def undo(self) -> None:
        """In the comparison's own process, however the run has ended."""
        if not (log := self._folder / "entries").exists():
            return
        entries = [json.loads(line) for line in log.read_text().splitlines()]
        early = (path for path, was, has_trained in entries if not (was or has_trained))
        keeps_early = sum(os.path.getsize(p) for p in early if os.path.isfile(p)) > _DOWNLOAD
        for path, was, has_trained in sorted(entries, key=lambda entry: entry[0], reverse=True):
            if was is None and (has_trained or not keeps_early):
                with contextlib.suppress(OSError):  # a folder that others have written to stays
                    os.rmdir(path) if os.path.isdir(path) else os.remove(path)
        for path, was, _ in entries:
            if was == "folder":
                os.makedirs(path, exist_ok=True)
            elif str(was).startswith("copy"):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.copy2(self._folder / was, path)
        shutil.rmtree(self._folder)
