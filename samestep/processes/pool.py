"""Starts local ranks, hands them work, and makes sure that they end."""

from __future__ import annotations

import contextlib
import pickle
import socket
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from samestep._errors import CollectiveError, SetupError, UsageError
from samestep.backends.registry import backend_class, resolve_name
from samestep.distributed.deadline import resolve_timeout
from samestep.processes.child import Child, describe_exit
from samestep.processes.worker import Failure, Worker
from samestep.utils.tempdirs import plain_folder

R = TypeVar("R")

_GRACE = 3.0  # how long ranks have to report, or to exit, once the job is over
_MAX_FOLDER_LENGTH = 72  # what TMPDIR may take of a Unix socket's 104 bytes of path


class RankTraceback(Exception):
    """Shows where in a rank an exception came from."""


class RankPool:
    """Local ranks that run one function after another. After a failure they start anew."""

    def __init__(self, backend: str | None, ranks: int, **options: Any) -> None:
        if isinstance(ranks, bool) or not isinstance(ranks, int) or ranks < 1:
            raise UsageError(f"The number of ranks must be 1 or more, not {ranks!r}.")
        self.backend, self.ranks, self._options = resolve_name(backend), ranks, options
        self._class = backend_class(self.backend)
        self._class.check_ranks(ranks)
        self._cleanup = contextlib.ExitStack()
        self._children: list[Child] = []
        self._links: list[Connection] = []

    def __enter__(self) -> RankPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(
        self, function: Callable[..., R], *args: Any, last: bool = False, limit: float | None = None
    ) -> list[R]:
        """Each rank's `function(backend, *args)`.

        Args:
            last: a rank exits as it finishes, so that any still waiting for it fail at once.
            limit: the seconds after which to end the ranks and raise `TimeoutError`.
        """
        try:
            request = pickle.dumps((function, args))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"Ranks are processes, so the function and its arguments must be picklable "
                f"({error}). Define the function at the top level of a module."
            ) from error
        try:
            if not self._children:
                self._start()
            for link in self._links:
                with contextlib.suppress(OSError):  # `_collect` reports a rank that has died
                    link.send((request, last))
            return self._collect(limit)
        except BaseException:
            self.close(patience=0)
            raise

    def close(self, patience: float = 30.0) -> None:
        """End the ranks, and whatever they started."""
        try:
            for link in self._links:
                link.close()
            deadline = time.monotonic() + patience
            for child in self._children:
                child.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in self._children:
                child.end()
            self._children, self._links = [], []
            self._cleanup.close()

    def _start(self) -> None:
        address = f"{self._cleanup.enter_context(plain_folder(_MAX_FOLDER_LENGTH))}/launcher"
        worker = Worker(self.backend, self._options, self.ranks, address)
        listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(worker.address)
        listener.listen(self.ranks)
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="samestep-")))
        for environment in self._cleanup.enter_context(self._class.rendezvous(self.ranks, folder)):
            self._children.append(Child(worker.main, environment))

        ranks: dict[Connection, int] = {}
        patience = max(resolve_timeout(self._options.get("timeout")), 120)
        while len(ranks) < self.ranks:
            unidentified = [link for link in self._links if link not in ranks]
            deaths = [child.link for child in self._children]  # readable only if a child dies
            ready = wait([*unidentified, listener, *deaths], patience)
            if link := next((link for link in unidentified if link in ready), None):
                reply = _receive(link)
                if isinstance(reply, Failure):
                    raise reply.exception() from RankTraceback(reply.trace)
                if reply is _NO_REPLY:
                    raise self._failed_start()
                ranks[link] = reply
            elif listener in ready:
                self._links.append(Connection(listener.accept()[0].detach()))
            else:
                raise self._failed_start()
        self._links.sort(key=ranks.__getitem__)

    def _failed_start(self) -> SetupError:
        return SetupError(
            f"The {self.backend} backend's ranks did not start{self._exits()}: see their output. "
            'A script that launches ranks needs an `if __name__ == "__main__":` guard.'
        )

    def _collect(self, limit: float | None) -> list[Any]:
        replies: dict[int, Any] = {}
        deadline = None if limit is None else time.monotonic() + limit
        failed = False
        while waiting := [link for rank, link in enumerate(self._links) if rank not in replies]:
            ready = wait(waiting, None if deadline is None else max(0, deadline - time.monotonic()))
            if not ready and not failed:
                late = [self._links.index(link) for link in waiting]
                raise TimeoutError(f"Ranks {late} had not finished after {limit:g} s.")
            if not ready:
                break
            for link in (link for link in waiting if link in ready):
                reply = replies[self._links.index(link)] = _receive(link)
                if not failed and (reply is _NO_REPLY or isinstance(reply, Failure)):
                    failed, deadline = True, time.monotonic() + _GRACE
        if failed:
            self._raise_cause(replies)
        return [replies[rank] for rank in range(self.ranks)]

    def _raise_cause(self, replies: dict[int, Any]) -> None:
        failures = [(rank, reply) for rank, reply in replies.items() if isinstance(reply, Failure)]
        errors = [(failure.exception(), rank, failure.trace) for rank, failure in failures]
        # A failed collective is mostly caused by another rank's error, so it sorts last.
        errors.sort(key=lambda found: isinstance(found[0], CollectiveError))
        dead = [rank for rank, reply in replies.items() if reply is _NO_REPLY]
        death = f"Rank {dead[0]} died{self._exits()}." if dead else ""
        if not errors:
            raise RuntimeError(death)
        error, rank, trace = errors[0]
        if dead and isinstance(error, CollectiveError):
            error = CollectiveError(f"{death} {error}")
        raise error from RankTraceback(f"on rank {rank}:\n{trace}")

    def _exits(self) -> str:
        ended = wait([child.link for child in self._children], 1)
        # A link closes just before the status is known.
        codes = {child.wait(1 if child.link in ended else 0) for child in self._children}
        ends = ", ".join(describe_exit(code) for code in codes if code)
        return f" ({ends})" if ends else ""


_NO_REPLY = object()


def _receive(link: Connection) -> Any:
    try:
        return pickle.loads(link.recv_bytes())
    except (EOFError, OSError):
        return _NO_REPLY
