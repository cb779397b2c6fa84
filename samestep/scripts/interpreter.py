"""Runs a script or a module in this process, as `python` would."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import importlib.util
import io
import itertools
import os
import pkgutil
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from samestep._errors import UsageError
from samestep.scripts.job import ScriptJob

_HERE = os.path.join(os.path.dirname(__file__), "")
_former_mains: list[ModuleType] = []  # their code is still running


def require_script(job: ScriptJob) -> None:
    """Raise a `UsageError` unless there is something to run. None of it is imported."""
    target = job.argv[0]
    if not job.is_module:
        if not os.path.exists(target):
            raise UsageError(f"There is no file {target}. Name a script, or a module after -m.")
        return
    package = target.partition(".")[0]
    here = package and importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
    if not (package and (here or package in sys.modules or importlib.util.find_spec(package))):
        raise UsageError(f"There is no module {target}. Install it, or run this from its folder.")


def run_as_main(job: ScriptJob) -> None:
    """Run the job's code as `__main__`, which it stays for exit handlers and for pickles."""
    main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    _former_mains.append(sys.modules["__main__"])
    sys.modules["__main__"], sys.argv = main, list(job.argv)
    target, path = job.argv[0], os.path.abspath(job.argv[0])
    if job.is_module:
        _search_first(os.getcwd())
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # noqa: SLF001
    elif pkgutil.get_importer(path) is not None:  # a folder or an archive
        _search_first(path)
        runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]  # noqa: SLF001
    else:
        _search_first(os.path.dirname(os.path.realpath(path)))
        vars(main).update(__file__=path, __cached__=None)
        main.__loader__ = SourceFileLoader("__main__", path)
        with io.open_code(path) as source:
            code = compile(source.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))


def _search_first(folder: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder  # in place of the folder of samestep's own command


def exit_status(error: BaseException) -> int:
    """Report an uncaught exception as `python` does, and give the status that it would."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF
        print(error.code, file=sys.stderr)
        return 1
    frames = _without_our_frames(error.__traceback__)
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _without_our_frames(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_HERE):
            kept.append(entry)
        entry = entry.tb_next
    for outer, inner in itertools.zip_longest(kept, kept[1:]):
        outer.tb_next = inner
    return next(iter(kept), None)


class SignalExit:
    """Ends this process by a signal, after all the exit handlers that were registered later."""

    def __init__(self) -> None:
        self._signal = 0
        atexit.register(self._raise)

    def code_for(self, status: int) -> int:
        """The code to exit with. If `status` is negative, its signal will come first."""
        self._signal = max(-status, 0)
        return 128 - status if status < 0 else status

    def _raise(self) -> None:
        if self._signal:
            with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to remove
                sys.stdout.flush()
                signal.signal(self._signal, signal.SIG_DFL)
            os.kill(os.getpid(), self._signal)
