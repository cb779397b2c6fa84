"""Calls a function in a process of its own, under any interpreter that has samestep."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from samestep._errors import SetupError, UsageError

R = TypeVar("R")


class Lost(RuntimeError):
    """The process crashed or hung, and gave no answer."""


def interpreter(path: str | None) -> str:
    """The Python at `path`, or this one."""
    found = sys.executable if path is None else shutil.which(os.path.expanduser(path))
    if found is None:
        raise UsageError(f"{path} is no program. Give the path of an environment's bin/python.")
    return found


def call(python: str, limit: float, function: Callable[..., R], *args: Any) -> R:
    """`function(*args)`, as one rank. What it prints goes to standard error.

    Raises:
        Lost: it crashed, or took more than `limit` seconds.
        SetupError, UsageError: as it raised them.
    """
    alone = {k: v for k, v in os.environ.items() if k not in ("WORLD_SIZE", "HOROVOD_SIZE")}
    with tempfile.TemporaryDirectory(prefix="samestep-") as name:
        folder = Path(name)
        (folder / "request").write_bytes(pickle.dumps((function, args), protocol=4))
        with (
            (folder / "output").open("wb") as output,
            subprocess.Popen(
                [python, "-u", "-c", f"import {__name__} as child; child._answer()", name],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=alone | {"TMPDIR": name},  # so that a crash leaves nothing behind
                start_new_session=True,
            ) as child,
        ):
            try:
                status = child.wait(limit)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
        printed = (folder / "output").read_text(errors="replace")
        sys.stderr.write(printed)
        if not (folder / "answer").exists():
            raise _silence(python, limit, status, printed)
        return _unpickled((folder / "answer").read_bytes())


def forked(function: Callable[[], R]) -> R:
    """`function()`, in a copy of this process, so that what it spoils stays there."""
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
        raise Lost(f"It crashed ({_ending(status)}).")
    return _unpickled(answer)


def _pickled_answer(function: Callable[..., object], *args: Any) -> bytes:
    try:
        answer = function(*args)
    except (SetupError, UsageError, Lost) as error:
        answer = error
    return pickle.dumps(answer, protocol=4)


def _unpickled(pickled: bytes) -> Any:
    if isinstance(answer := pickle.loads(pickled), Exception):
        raise answer
    return answer


def _ending(status: int) -> str:
    return signal.Signals(-status).name if status < 0 else f"exit status {status}"


def _silence(python: str, limit: float, status: int | None, printed: str) -> Exception:
    if status is None:
        return Lost(f"It had not finished after {limit:g} s. If it is only slow, raise --timeout.")
    last_line = "".join(printed.strip().splitlines()[-1:])
    if "No module named 'samestep" in last_line:
        return SetupError(f"{python} lacks this samestep. Install the same version there.")
    return Lost(f"It crashed ({_ending(status)})" + (f": {last_line}" if last_line else "."))


def _answer() -> None:
    folder = Path(sys.argv.pop())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    function, args = pickle.loads((folder / "request").read_bytes())
    (folder / "draft").write_bytes(_pickled_answer(function, *args))
    (folder / "draft").rename(folder / "answer")
    os._exit(0)  # a vendor can crash or hang as it shuts down


def _end_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    os.killpg(0, signal.SIGKILL)
