"""Cuts and joins parts into messages of one size, of which only a few exist at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from samestep.backends.base import Backend
from samestep.distributed.buckets import BUCKET_BYTES, into_buckets
from samestep.distributed.collectives import Pending

#: On a CPU, copying a tensor of so many entries costs more than messages of its own.
LARGE = 1 << 18
# On a CPU, a copy of more entries would leave the cache, and malloc would take fresh pages for it.
_CACHED = 1 << 20
_IN_FLIGHT = 3


class ShardSpan(NamedTuple):
    """Some entries of every rank's part of the tensor at `place`."""

    place: int
    entries: slice

    @property
    def length(self) -> int:
        return int(self.entries.stop - self.entries.start)


def messages(backend: Backend, lengths: Sequence[int]) -> list[list[ShardSpan]]:
    """The spans of each message, for parts of these lengths."""
    bucket, on_cpu = BUCKET_BYTES // 4, backend.device.type == "cpu"
    uncut, cut, joined = (
        max(entries // backend.world_size, 1)
        for entries in ((bucket, _CACHED, LARGE) if on_cpu else (bucket,) * 3)
    )
    spans = [
        ShardSpan(place, slice(start, min(start + stride, length)))
        for place, length in enumerate(lengths)
        for stride in [uncut if length <= uncut else cut]
        for start in range(0, length, stride)
    ]
    return into_buckets(spans, lambda span: span.length, lambda _: None, joined)


class InFlight:
    """Collectives that are under way. Starting one too many ends the oldest."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Pending, Callable[[Tensor], object]]] = deque()

    def add(self, pending: Pending, then: Callable[[Tensor], object]) -> None:
        self._queue.append((pending, then))
        self.finish(keep=_IN_FLIGHT - 1)

    def finish(self, keep: int = 0) -> None:
        while len(self._queue) > keep:
            pending, then = self._queue.popleft()
            then(pending.wait())
