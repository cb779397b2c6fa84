"""A function in a process of its own, which may crash or hang and is never left behind."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from samestep._errors import SetupError, UsageError
from samestep.distributed.launchers import outside_any_job
from samestep.utils.tempdirs import plain_folder

R = TypeVar("R")


class Lost(RuntimeError):
    """The process crashed or hung, and gave no answer."""


class Child:
    """Runs `function(link, *args)` in a new process group, which ends with this process.

    Args:
        python: an interpreter that has samestep, started with `subprocess.Popen`'s `options`.
            By default the child is multiprocessing's, and imports this process's main module.

    Attributes:
        link: this end of a connection to the function.
    """

    def __init__(
        self, function: Callable[..., object], *args: Any, python: str | None = None, **options: Any
    ) -> None:
        self.link, theirs = multiprocessing.Pipe()
        self._process: BaseProcess | subprocess.Popen[bytes]
        with theirs:
            if python is None:
                context = multiprocessing.get_context("spawn")
                self._process = context.Process(target=serve, args=(theirs,))
                self._process.start()
            else:
                code = f"from {__name__} import serve; serve({theirs.fileno()})"
                options |= {"stdin": subprocess.PIPE, "pass_fds": [theirs.fileno()]}
                # `python` may be a wrapper script, which then belongs to the group too.
                command = [python, "-u", "-c", code]
                self._process = subprocess.Popen(command, start_new_session=True, **options)
        with contextlib.suppress(OSError):  # `receive` reports a child that has died
            self.link.send_bytes(pickle.dumps((function, args)))

    def receive(self, limit: float) -> Any:
        """Its next message. Raises `TimeoutError` after `limit` seconds, and `Lost` if it died."""
        deadline = time.monotonic() + limit
        # A process that it forked may keep the link open after its death.
        while not self.link.poll(0.2) and self.wait(0) is None:
            if time.monotonic() > deadline:
                raise TimeoutError
        with contextlib.suppress(EOFError, ConnectionError):
            if self.link.poll():
                return self.link.recv()
        raise Lost(f"crashed ({describe_exit(self.wait(5))})")

    def wait(self, limit: float | None) -> int | None:
        """Its exit status, if it ends within `limit` seconds."""
        if isinstance(self._process, BaseProcess):
            self._process.join(limit)
            return self._process.exitcode
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(limit)
        return self._process.returncode

    def end(self, patience: float = 0) -> None:
        """End it and whatever it started. With `patience`, SIGTERM first lets it tidy up."""
        assert self._process.pid is not None
        try:
            if patience:
                self._process.terminate()
                self.wait(patience)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()  # it may not have made its group yet
            self.wait(None)
            self.link.close()
            if isinstance(self._process, subprocess.Popen) and self._process.stdin:
                self._process.stdin.close()


def serve(link: Connection | int) -> None:
    """The entry point of a `Child`'s process."""
    if parent := multiprocessing.parent_process():
        os.setsid()
    lifeline = parent.sentinel if parent else sys.stdin.fileno()  # readable once the parent ends

    def end_with_parent() -> None:
        wait([lifeline])
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    link = Connection(link) if isinstance(link, int) else link
    function, args = link.recv()
    function(link, *args)


def describe_exit(status: int | None) -> str:
    """The signal that ended a process, or its exit status."""
    return signal.Signals(-status).name if status and status < 0 else f"exit status {status}"


def interpreter(path: str | None) -> str:
    """The Python at `path`, or this one."""
    found = sys.executable if path is None else shutil.which(os.path.expanduser(path))
    if found is None:
        raise UsageError(f"{path} is not a program. Name an environment's bin/python.")
    return found


def call(
    python: str, limit: float, function: Callable[..., R], *args: Any, quiet: bool = False
) -> R:
    """`function(*args)`, as one rank. Unless `quiet`, what it prints goes to standard error.

    Raises:
        Lost: it crashed, or took more than `limit` seconds. A `TimeoutError` is then the cause.
        SetupError, UsageError: as it raised them.
    """
    env = outside_any_job()
    with plain_folder() as folder:
        env["TMPDIR"] = folder  # so that a crash leaves nothing behind
        with (output := Path(folder, "output")).open("wb") as log:
            child = Child(_answer, function, args, python=python, env=env, stdout=log, stderr=log)
        try:
            answer = child.receive(limit)
        except (TimeoutError, Lost) as error:
            raise explain_crash(error, python, limit, output.read_text(errors="replace")) from error
        finally:
            child.end()
            if not quiet:
                sys.stderr.write(output.read_text(errors="replace"))
    return _unpickled(answer)


def explain_crash(error: Exception, python: str, limit: float, output: str) -> Exception:
    """What to raise for a child that has printed `output`, and given no answer."""
    if isinstance(error, TimeoutError):
        advice = "If it is only slow, raise --timeout."
        return Lost(f"The process had not finished after {limit:g} s. {advice}")
    last = "".join(output.strip().splitlines()[-1:])
    if "No module named 'samestep" in last:
        return SetupError(f"{python} lacks this samestep. Install the same version there.")
    return Lost(f"The process {error}{f': {last}' if last else '.'}")


def _answer(link: Connection, function: Callable[..., object], args: tuple[Any, ...]) -> None:
    link.send(_pickled_answer(function, *args))
    os._exit(0)  # a vendor can crash or hang as it shuts down


def forked(function: Callable[[], R]) -> R:
    """`function()`, in a copy of this process, so that this one's state is unharmed."""
    sys.stdout.flush()
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with open(writing, "wb") as pipe:
                pipe.write(_pickled_answer(function))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not answer:
        raise Lost(f"The forked process crashed ({describe_exit(status)}).")
    return _unpickled(answer)


def _pickled_answer(function: Callable[..., object], *args: Any) -> bytes:
    try:
        answer = function(*args)
    except (SetupError, UsageError, Lost) as error:
        answer = error
    return pickle.dumps(answer)


def _unpickled(pickled: bytes) -> Any:
    if isinstance(answer := pickle.loads(pickled), Exception):
        raise answer
    return answer
