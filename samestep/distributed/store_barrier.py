"""Lets ranks talk through the notice board, from places where a collective would be out of turn.

Collectives pair up by their order. One that a signal handler or a second thread starts would meet
whatever the other ranks happen to be in.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

from samestep._errors import CollectiveError
from samestep.distributed.deadline import CollectiveCall, waiting_in
from samestep.distributed.transport import Transport

PATIENCE = 5.0  # seconds, for a rank that may well never come


class NoMeeting(CollectiveError):
    """The ranks did not all come. The message says who is missing."""


class Board:
    """One rank's view of the notice board, and of the collectives that it has started."""

    def __init__(self, transport: Transport, rank: int) -> None:
        self._transport, self._rank = transport, rank
        self._threads: set[int] = set()
        self._started: dict[tuple[int, ...], int] = {}
        self._turns: dict[str, threading.Lock] = {}

    def hear(self, call: CollectiveCall) -> None:
        """This thread has started a collective."""
        self._threads.add(threading.get_ident())
        self._started[call.members] = call.number

    def expect(self, thread: threading.Thread) -> None:
        """That thread runs collectives which this board does not hear of."""
        self._threads.add(thread.ident or 0)

    def knows_this_thread(self) -> bool:
        """Whether it is one that runs the collectives."""
        return threading.get_ident() in self._threads

    def exists(self) -> bool:
        """Whether the vendor has a board, and it can still be reached."""
        with contextlib.suppress(RuntimeError, OSError):
            self._transport.post_note("board", "1")
            return self._transport.read_note("board") is not None
        return False

    @contextlib.contextmanager
    def meeting(
        self, subject: str, ranks: int, timeout: float, *, urgent: bool
    ) -> Iterator[Callable[[Any], list[Any]]]:
        """Wait for all ranks to name this `subject`, and give a function that gathers JSON values.

        A late rank has `timeout`, but only `PATIENCE` if it is `urgent` or collectives go on.
        """
        topic = f"{zlib.crc32(os.fsencode(subject)):08x}"
        turn = self._turns.setdefault(topic, threading.Lock())
        if not turn.acquire(timeout=min(PATIENCE, timeout) if urgent else timeout):
            raise NoMeeting("this rank is still in an earlier such call")
        meeting, started = _Meeting(self._transport, topic, self._rank, ranks), dict(self._started)

        def is_hopeless(waited: float) -> bool:
            return waited > timeout or (waited > PATIENCE and (urgent or self._ran(started, ranks)))

        try:
            meeting.join(is_hopeless)
            yield partial(meeting.gather, timeout)
        finally:
            with contextlib.suppress(NoMeeting):
                meeting.leave()
            turn.release()

    def _ran(self, before: dict[tuple[int, ...], int], ranks: int) -> bool:
        """Whether this rank has started a collective since, or another waits in a later one."""
        waiting = (waiting_in(self._transport, rank) for rank in range(ranks))
        return before != self._started or any(
            number > before.get(members, number) for members, number in waiting
        )


class _Meeting:
    """Notes outlive a meeting, so each rank signs its own with a ticket that rank 0 has seen."""

    def __init__(self, transport: Transport, topic: str, rank: int, ranks: int) -> None:
        self._transport, self._topic, self._rank, self._ranks = transport, topic, rank, ranks
        self._ticket, self._rounds = os.urandom(8).hex(), count()
        self._tickets: list[str] = []

    def join(self, is_hopeless: Callable[[float], bool]) -> None:
        def every_ticket() -> list[str] | None:
            if self._rank == 0:
                tickets = self._read_all("here")
                return tickets if all(tickets) else None
            tickets = self._read("tickets", 0) or []
            return tickets if self._ticket in tickets else None

        self._post("here", self._ticket)
        try:
            if (tickets := _poll(every_ticket, is_hopeless)) is None:
                absent = [rank for rank, it in enumerate(self._read_all("here")) if not it]
                raise NoMeeting(f"rank {min(absent, default=0)} did not make the same call")
        finally:
            self._post("here", None)
        self._tickets = tickets
        self._post("tickets", tickets)

    def gather(self, timeout: float, value: Any) -> list[Any]:
        # Two notes suffice, since no rank gets two rounds ahead of another.
        key = f"round{(number := next(self._rounds)) % 2}"
        self._post(key, [self._ticket, number, value])

        def note_of(rank: int) -> Any:
            left, note = self._read("left", rank), self._read(key, rank)
            if note is not None and note[:2] == [self._tickets[rank], number]:
                return note
            if left == self._tickets[rank]:
                raise NoMeeting(f"rank {rank} gave up")
            return None

        values = []
        for rank in range(self._ranks):
            if (note := _poll(partial(note_of, rank), lambda waited: waited > timeout)) is None:
                raise NoMeeting(f"rank {rank} stopped answering")
            values.append(note[2])
        return values

    def leave(self) -> None:
        def all_have_left() -> bool | None:
            return self._read_all("left") == self._tickets or None

        self._post("left", self._ticket)
        if self._rank == 0 and self._tickets:  # the board may end with its process
            _poll(all_have_left, lambda waited: waited > PATIENCE)

    def _post(self, key: str, value: Any) -> None:
        with _reaching_the_board():
            self._transport.post_note(f"{self._topic}-{key}-{self._rank}", json.dumps(value))

    def _read(self, key: str, rank: int) -> Any:
        with _reaching_the_board():
            return json.loads(self._transport.read_note(f"{self._topic}-{key}-{rank}") or "null")

    def _read_all(self, key: str) -> list[Any]:
        return [self._read(key, rank) for rank in range(self._ranks)]


@contextlib.contextmanager
def _reaching_the_board() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise NoMeeting(f"the other ranks cannot be reached ({error})") from error


def _poll(look: Callable[[], Any], is_hopeless: Callable[[float], bool]) -> Any:
    start = time.monotonic()
    while (found := look()) is None and not is_hopeless(waited := time.monotonic() - start):
        time.sleep(min(0.002 + waited / 10, 0.2))
    return found


#: By the group of all ranks, from its first collective on.
boards: weakref.WeakKeyDictionary[object, Board] = weakref.WeakKeyDictionary()


def hear(world: object, transport: Transport, call: CollectiveCall) -> None:
    """Tell `world`'s board of a collective that is starting."""
    if world not in boards:
        boards[world] = Board(transport, call.caller)
    boards[world].hear(call)


def require_every_rank(world: Any, subject: str, remedy: str) -> None:
    """Raise a `CollectiveError` unless all ranks come here, before collectives that would cross."""
    if (board := boards.get(world)) is None or not board.exists():
        return
    try:
        with board.meeting(subject, world.world_size, world.timeout, urgent=False):
            pass
    except NoMeeting as reason:
        raise CollectiveError(f"{subject}, but {reason}. {remedy}") from None
