"""Runs the suite in a process of its own, which a backend may crash or hang without harm."""

from __future__ import annotations

import contextlib
import signal
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from samestep._errors import SetupError, UsageError
from samestep.compat_tests.runner.results import CheckOutcome, Results
from samestep.processes.child import Child, Lost

_SLACK = 90  # seconds, beyond a test's own, for ranks to start and to end
_USAGE_ERROR, _NO_TESTS = 4, 5  # pytest's exit codes


def run_suite(
    backend: str,
    ranks: int = 1,
    *,
    optimizers: Sequence[str] = (),
    keywords: str = "",
    fused: bool = False,
    timeout: float = 120,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> Results:
    """Judge `backend`. `keywords` is an expression for pytest's `-k`.

    Raises:
        SetupError: the backend says that it cannot run here.
        UsageError: the selection is malformed or empty.
    """
    arguments = [
        f"--samestep-backend={backend}",
        f"--samestep-ranks={ranks}",
        f"--samestep-timeout={timeout}",
        *(f"--samestep-optimizer={name}" for name in optimizers),
        *(["--samestep-fused"] if fused else []),
        *([f"-k {keywords}"] if keywords else []),
    ]
    results, start = Results(backend, ranks, fused), time.perf_counter()
    waiting: dict[str, CheckOutcome] = {}
    done: list[CheckOutcome] = []
    limit = 2 * timeout + _SLACK  # a test may run the ranks twice, each within the timeout
    with (
        tempfile.TemporaryDirectory(prefix="samestep-") as folder,
        contextlib.closing(_session(arguments, folder, limit)) as session,
    ):
        for kind, payload in session:
            if kind == "collected":
                waiting = {test.name: test for test in payload}
            elif kind == "facts":
                vars(results).update(vars(payload))
            elif kind == "outcome":
                del waiting[payload.name]
                done.append(payload)
                on_progress(len(done), len(done) + len(waiting))
            elif kind == "refused":
                raise SetupError(payload)
        log = Path(folder, "pytest.log")
        output = log.read_text(errors="replace")[-4000:] if log.exists() else ""

    if (kind, payload) == ("ended", _NO_TESTS):
        raise UsageError("No test matches that selection. Change or drop -k or --optimizer.")
    if (kind, payload) == ("ended", _USAGE_ERROR):
        raise UsageError(output.rpartition("ERROR: ")[2].strip())
    if waiting or not done:
        trouble = (
            payload if kind == "lost" else f"The suite stopped with pytest's status {payload}."
        )
        for test in waiting.values() or [CheckOutcome("loading", "loading", None)]:
            test.message, test.details = trouble, output
            done.append(test)
    results.tests, results.seconds = done, round(time.perf_counter() - start, 1)
    return results


def _session(
    arguments: list[str], folder: str, limit: float
) -> Generator[tuple[str, Any], None, None]:
    """The session's (kind, payload) messages. The last is "ended" or "lost"."""
    child, kind = Child(_run_session, arguments, folder), None
    try:
        while kind != "ended":
            kind, payload = child.receive(limit)
            yield kind, payload
    except TimeoutError:
        yield "lost", f"Loading or starting the backend hung for {limit:g} s."
    except Lost as crash:
        yield "lost", f"The suite's process {crash}."
    finally:
        child.end(patience=0 if kind == "ended" else 5)  # its ranks end with it


def _run_session(launcher: Connection, arguments: list[str], folder: str) -> None:
    from samestep.compat_tests.runner import session  # only this process needs pytest

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # pytest then closes the ranks
    session.run(launcher, arguments, folder)
