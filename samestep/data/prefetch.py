"""Uploads the next batch while a device is still busy with the last."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from samestep.data.loaders import is_indexed, is_settled, sampler_of
from samestep.data.read_plan import LoadedBatch


def prefetched(
    loader: Any, reads: Iterator[LoadedBatch], upload: Callable[[Any], Any]
) -> Iterator[LoadedBatch]:
    """`reads`, with each share uploaded as the one before it is given.

    It reads early only where no loop could tell, so the numbers and the saved positions are
    those of any other backend.
    """
    waiting: list[LoadedBatch] = []
    try:
        for read in itertools.islice(reads, _safe_prefetch_count(loader)):
            waiting.append(read._replace(share=upload(read.share)))
            if waiting[1:]:
                yield waiting.pop(0)
    except Exception:
        yield from waiting  # the error belongs to the batch after it
        raise
    yield from waiting
    yield from reads


def _safe_prefetch_count(loader: Any) -> int:
    """How many of a pass's batches can be taken early, without a draw or a call in this process."""
    if not (is_indexed(loader) and is_settled(loader) and loader.num_workers):
        return 0
    if getattr(sampler_of(loader), "replacement", False):
        return 0
    # Workers run ahead, and a sampler draws once more as they reach its end.
    return max(0, len(loader) - loader.num_workers * (loader.prefetch_factor or 2) - 1)
