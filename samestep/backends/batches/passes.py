"""Passes over a loader, on one rank alone or on several together."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from samestep._errors import UsageError
from samestep.backends.batches.agreement import checked
from samestep.backends.batches.generators import GLOBAL, generators_in
from samestep.backends.batches.shuffling import SharedDraws, has_plain_sampler, is_plain, sampler_of
from samestep.backends.batches.splitting import Splitter
from samestep.distributed.collectives import Group

LoaderSource = Callable[[], Iterable[Any]] | Iterable[Any]

_END = object()


class Sharing(NamedTuple):
    """The ranks that split each batch between them."""

    group: Group
    collectives: Callable[[], int]  # how many it has run


def check_steps(steps: int | None) -> None:
    """Refuse a number of steps that no backend could run."""
    if steps is not None and (not isinstance(steps, int) or steps < 0):
        raise UsageError(f"steps must be a whole number, or None for one pass, not {steps!r}.")


def open_loader(source: LoaderSource) -> Iterable[Any]:
    """The loader itself, whether `source` is one or makes one."""
    return source() if callable(source) else source


def is_sharded(loader: Iterable[Any]) -> bool:
    """Whether `loader` is known to give each rank rows of its own."""
    sampler = sampler_of(loader)
    return isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1


class Passes:
    """Gives a loader's batches as they are.

    Attributes:
        splitter: what divides them among the ranks, once there is a loader.
    """

    def __init__(self, source: LoaderSource) -> None:
        self._source = source
        self._loader: Iterable[Any] | None = None
        self.splitter: Splitter | None = None

    def loader(self) -> Iterable[Any]:
        """The one for the next pass."""
        if self._loader is None or isinstance(self._loader, Iterator):  # that serves one pass
            self._loader = self._open()
        return self._loader

    def whole(self, loader: Iterable[Any], limit: int | None) -> Iterator[Any]:
        """A pass, or its first `limit` batches."""
        return itertools.islice(loader, limit)

    def share(self, batch: Any) -> Any:
        """This rank's part of a batch."""
        return batch

    def skip(self, loader: Iterable[Any]) -> None:
        """Spend a pass as cheaply as will do for a loader that counts them."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            deque(() if isinstance(loader, Iterator) else loader, maxlen=0)
        elif loader.persistent_workers:  # only their first pass draws a seed for them
            next(iter(loader), None)
        elif not has_plain_sampler(loader):
            deque(
                loader.sampler if loader.batch_sampler is None else loader.batch_sampler, maxlen=0
            )

    def _open(self) -> Iterable[Any]:
        return open_loader(self._source)


class SharedPasses(Passes):
    """Gives this rank its share of batches that are the same on all ranks.

    The ranks meet as a pass begins. After that any of them may leave, so they meet again only
    where the loop has just made them meet anyway.
    """

    def __init__(self, source: LoaderSource, sharing: Sharing) -> None:
        super().__init__(source)
        self._group, self._collectives = sharing
        self._agreed = True
        self._before_loop = 0  # the count of collectives as the loop took its last batch

    def loader(self) -> Iterable[Any]:
        loader = super().loader()
        self.splitter = self.splitter or Splitter(loader, self._group.world_size)
        return loader

    def whole(self, loader: Iterable[Any], limit: int | None) -> Iterator[Any]:
        assert self.splitter is not None
        if is_sharded(loader):
            raise UsageError(
                "The loader's DistributedSampler gives each rank its own rows already, so "
                "splitting its batches would drop most of them. Pass sharded=True."
            )
        batches: Iterator[Any] = itertools.islice(self._drawn_alike(loader), limit)
        if self._agreed:
            read, self._agreed = checked(self._group, self.splitter, batches)
            batches = itertools.chain(_emptying(read), batches)
        for batch in batches:
            self._before_loop = self._collectives()
            yield batch

    def share(self, batch: Any) -> Any:
        assert self.splitter is not None
        return self.splitter.share(batch, self._group.rank)

    def _open(self) -> Iterable[Any]:
        if not callable(self._source):
            return self._source
        with SharedDraws(self._group, [*GLOBAL, *generators_in(self._source)]).lent():
            return self._source()

    def _drawn_alike(self, loader: Any) -> Iterator[Any]:
        plain = is_plain(loader)
        if plain:
            generators = [GLOBAL[0], *generators_in([loader.generator, sampler_of(loader)])]
        else:
            generators = [*GLOBAL, *generators_in(loader)]
        draws = SharedDraws(self._group, generators)
        with draws.lent():
            batches = iter(loader)
            batch = next(batches, _END)
        if plain:  # its order is settled
            draws.leave_out(torch.default_generator)
        while batch is not _END:
            yield batch
            if draws.drew and not plain and self._collectives() != self._before_loop:
                draws.follow_first_rank()  # the loop may have drawn from the same generators
            with draws.lent():
                batch = next(batches, _END)


def _emptying(items: list[Any]) -> Iterator[Any]:
    while items:
        yield items.pop(0)
