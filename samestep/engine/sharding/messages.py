"""Cuts and joins parts into messages of one size, of which only a few exist at a time."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from samestep.backends.base import Backend
from samestep.distributed.buckets import BUCKET_BYTES, into_buckets
from samestep.distributed.collectives import Pending

# On a CPU, larger ones leave the cache, and malloc takes fresh pages for each.
_CPU_BYTES = 4 << 20
_IN_FLIGHT = 3


class Span(NamedTuple):
    """Some entries of every rank's part of the tensor at `place`."""

    place: int
    entries: slice

    @property
    def length(self) -> int:
        return int(self.entries.stop - self.entries.start)


def messages(
    backend: Backend, lengths: Sequence[int], kinds: Sequence[Hashable]
) -> list[list[Span]]:
    """The spans of each message, for parts of these lengths. Only those of one kind share one."""
    size = _CPU_BYTES if backend.device.type == "cpu" else BUCKET_BYTES
    limit = max(size // (4 * backend.world_size), 1)
    longest = limit if backend.capabilities.eager else sys.maxsize
    spans = [
        Span(place, slice(start, min(start + longest, length)))
        for place, length in enumerate(lengths)
        for start in range(0, length, longest)
    ]
    return into_buckets(spans, lambda span: span.length, lambda span: kinds[span.place], limit)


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
