"""Uploads the next batch while a device is still busy with the last."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from samestep.backends.batches.passes import Passes
from samestep.backends.batches.shuffling import has_plain_sampler, sampler_of


class PassesAhead(Passes):
    """`passes`, with each share uploaded as the one before it is given.

    It reads early only where no loop could tell, so the numbers and the saved positions are
    those of any other backend.
    """

    def __init__(self, passes: Passes, upload: Callable[[Any], Any]) -> None:
        self._passes, self._upload = passes, upload
        self._ready: list[Any] = []  # the share of the batch that is being given, if uploaded

    def loader(self) -> Iterable[Any]:
        return self._passes.loader()

    def skip(self, loader: Iterable[Any]) -> None:
        self._passes.skip(loader)

    def share(self, batch: Any) -> Any:
        return self._ready.pop() if self._ready else self._passes.share(batch)

    def whole(self, loader: Iterable[Any], limit: int | None) -> Iterator[Any]:
        batches = self._passes.whole(loader, limit)
        waiting: list[tuple[Any, Any]] = []
        try:
            for batch in itertools.islice(batches, _unnoticed(loader)):
                waiting.append((batch, self._upload(self._passes.share(batch))))
                yield from self._given(waiting, keep=1)
        except Exception:
            yield from self._given(waiting, keep=0)  # the error belongs to the batch after it
            raise
        yield from self._given(waiting, keep=0)
        yield from batches

    def _given(self, waiting: list[tuple[Any, Any]], keep: int) -> Iterator[Any]:
        while len(waiting) > keep:
            batch, *self._ready = waiting.pop(0)
            yield batch


def _unnoticed(loader: Any) -> int:
    """How many of a pass's batches can be taken early, without a draw or a call in this process."""
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        return 0
    sampler = sampler_of(loader)
    settled = has_plain_sampler(loader) or type(sampler) is DistributedSampler
    if not loader.num_workers or not settled or getattr(sampler, "replacement", False):
        return 0
    # Workers run ahead, and a sampler draws once more as they reach its end.
    return max(0, len(loader) - loader.num_workers * (loader.prefetch_factor or 2) - 1)
