"""Runs the job again and again. Each run is forked from a process that has only imported torch."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from samestep._errors import SetupError, UsageError
from samestep.compat_tests.comparing.journal import Journal
from samestep.compat_tests.comparing.results import RunRecord, RunRequest
from samestep.compat_tests.comparing.running import play
from samestep.distributed.launchers import outside_any_job
from samestep.processes.child import Child, Lost, describe_exit, explain_crash


class Workers(contextlib.AbstractContextManager["Workers"]):
    """One for each interpreter.

    Args:
        limit: the seconds that a run may take.
    """

    def __init__(self, folder: Path, limit: float) -> None:
        self._folder, self._limit, self._log = folder, limit, folder / "output"
        self._children: dict[str, Child] = {}

    def __exit__(self, *exception: object) -> None:
        while self._children:
            self._children.popitem()[1].end()

    def run(self, python: str, request: RunRequest, on_step: Callable[[], None]) -> RunRecord:
        """Raises `Lost` if it crashes or hangs, and any `SetupError` or `UsageError` of its own."""
        self._log.write_bytes(b"")
        try:
            for message in self._messages(python, request):
                if isinstance(message, RunRecord):
                    return message
                if isinstance(message, Exception):
                    raise message
                on_step()
            raise AssertionError
        except (Lost, TimeoutError) as error:
            self._children.pop(python).end()
            raise explain_crash(error, python, self._limit, self.output()) from None
        except KeyboardInterrupt:
            self.__exit__()  # so that it changes no more files
            raise
        finally:
            Journal(self._folder).undo()

    def output(self) -> str:
        """What the last run has printed."""
        return self._log.read_text(errors="replace")

    def _messages(self, python: str, request: RunRequest) -> Iterator[object]:
        if python not in self._children:
            # A set, such as a vocabulary, is to have one order in all runs.
            env = {"PYTHONHASHSEED": "0"} | outside_any_job() | {"TMPDIR": str(self._folder)}
            with self._log.open("ab") as log:
                self._children[python] = Child(
                    _serve, python=python, env=env, stdout=log, stderr=log
                )
        child, deadline = self._children[python], time.monotonic() + self._limit
        with contextlib.suppress(OSError):  # `receive` reports a child that has died
            child.link.send(request)
        while True:
            yield child.receive(deadline - time.monotonic())


def _serve(link: Connection) -> None:
    importlib.import_module("torch._dynamo")  # which every run would
    while True:
        request = link.recv()
        if (run := os.fork()) == 0:
            _answer(link, request)
        if status := os.waitstatus_to_exitcode(os.waitpid(run, 0)[1]) - _ANSWERED:
            link.send(Lost(f"crashed ({describe_exit(status + _ANSWERED)})"))


_ANSWERED = 77  # a status that no job is likely to exit with by itself


def _answer(link: Connection, request: RunRequest) -> NoReturn:
    pid = os.getpid()

    def finish(answer: object) -> NoReturn:
        if os.getpid() == pid:  # and not a process that the job has forked
            sys.stdout.flush()
            link.send(answer)
        os._exit(_ANSWERED if os.getpid() == pid else 0)  # a vendor can hang as it shuts down

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        finish(play(request, lambda: link.send("step"), finish))
    except (SetupError, UsageError) as error:
        finish(error)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
