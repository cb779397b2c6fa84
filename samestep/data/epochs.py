"""Reads one epoch of a loader at a time, and gives this rank its share of each batch."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from samestep._errors import UsageError
from samestep.data.consistency import audited, shared_indices
from samestep.data.digests import sketch
from samestep.data.generators import SharedRNG, generators_in
from samestep.data.indices import IndexedEpoch
from samestep.data.loaders import LoaderSource, has_fixed_order, is_indexed, open_loader, sampler_of
from samestep.data.read_plan import LoadedBatch, ReadPlan, Resume
from samestep.data.splitting import (
    BatchSplitter,
    equal_share,
    require_rows_of_examples,
    row_ranges,
    shallow_copy,
)
from samestep.utils.rng import GLOBAL

_END = object()


class EpochReader:
    """Gives this rank its share of batches that are the same on all ranks.

    The ranks synchronize as an epoch begins. After that any of them may leave the loop, so they
    synchronize again only after a batch for which the loop itself ran a collective.

    Attributes:
        opened: loaders that the source has made already, which are used first.
    """

    def __init__(self, source: LoaderSource, plan: ReadPlan) -> None:
        self.source, self.plan = source, plan
        self.opened: list[Iterable[Any]] = []
        self._loader: Iterable[Any] | None = None
        self._before_loop: int | None = None  # the count of collectives as the loop took a batch
        self._loop_synced = False  # the loop has run one since

    def loader(self) -> Iterable[Any]:
        """The loader for the next epoch."""
        if self._loader is None or isinstance(self._loader, Iterator):  # it lasts one epoch
            with contextlib.ExitStack() as stack:
                if self.plan.sharing is not None and callable(self.source):
                    rng = SharedRNG(self.plan.sharing.group, [*GLOBAL, *generators_in(self.source)])
                    stack.enter_context(rng.rank0_rng())
                self._loader = self.opened.pop() if self.opened else open_loader(self.source)
        return self._loader

    def read(self, loader: Any, resume: Resume | None = None) -> Iterator[LoadedBatch]:
        sharing = None if has_fixed_order(loader) else self.plan.sharing
        for loaded in self._read(loader, resume):
            self._before_loop = sharing and sharing.collectives()
            yield loaded
            self._loop_synced = sharing is not None and sharing.collectives() != self._before_loop

    def _read(self, loader: Any, resume: Resume | None) -> Iterator[LoadedBatch]:
        self._loop_synced = False
        plan, skipped = self.plan, resume.skipped if resume else 0
        sampler = sampler_of(loader)
        if plan.sharing and isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise UsageError(
                "The loader's DistributedSampler gives each rank its own rows already, so "
                "splitting its batches would drop most of them. Pass sharded=True to batches, "
                "and give evaluate a loader without a DistributedSampler."
            )
        if not is_indexed(loader):
            yield from self._read_whole_batches(loader, skipped)
            return
        if plan.seeded and resume and resume.reread:
            plan = plan._replace(seeded=False)  # as the epoch was begun
        if plan.sharing is None:
            batches: Iterable[LoadedBatch] = IndexedEpoch(loader, plan, resume)
        else:
            agreed = partial(shared_indices, plan.sharing.group, loader, can_sync=self._can_sync)
            shufflers = generators_in([loader.generator, loader.batch_sampler], loader.dataset)
            epoch = IndexedEpoch(loader, plan, resume, agreed)
            batches = self._with_shared_rng(loader, epoch, shufflers)
        for number, loaded in enumerate(batches):
            is_whole = plan.split is not None and number >= skipped
            yield self._split(loaded) if is_whole else loaded

    def skip(self, loader: Iterable[Any]) -> None:
        """Use up an epoch cheaply, since a loader's order may depend on how many it has served."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            deque(() if isinstance(loader, Iterator) else loader, maxlen=0)
        elif loader.persistent_workers and not is_indexed(loader):
            deque(loader, maxlen=0)
        elif not has_fixed_order(loader):
            deque(loader._index_sampler, maxlen=0)  # noqa: SLF001

    def rejoin(self) -> None:
        """Record that every rank has set its RNGs, which counts as a synchronization."""
        self._before_loop = None

    def _read_whole_batches(self, loader: Iterable[Any], skipped: int) -> Iterator[LoadedBatch]:
        plan, splitter, batches = self.plan, BatchSplitter(loader), loader
        if plan.sharing is not None:
            batches = self._with_shared_rng(loader, loader, generators_in(loader))
            batches = audited(plan.sharing.group, batches, self._can_sync)
        for number, batch in enumerate(batches):
            loaded = LoadedBatch(batch, [] if number and has_fixed_order(loader) else sketch(batch))
            if number >= skipped and plan.split is not None:
                loaded = self._split(loaded)
            elif number >= skipped and (plan.ranks > 1 or plan.pick):
                loaded = self._split_by_rows(loaded, splitter)
                if not number and not plan.pick:
                    require_rows_of_examples(loader, loaded.size)
            yield loaded

    def _split(self, loaded: LoadedBatch) -> LoadedBatch:
        split, rank, ranks = self.plan.split, self.plan.rank, self.plan.ranks
        assert split is not None
        whole = loaded.share
        if self.plan.same_shapes:
            share = equal_share((split(shallow_copy(whole), r, ranks) for r in range(ranks)), rank)
        else:
            share = split(shallow_copy(whole) if self.plan.same_padding else whole, rank, ranks)
        return loaded._replace(share=share, size=None, whole=whole)

    def _split_by_rows(self, loaded: LoadedBatch, splitter: BatchSplitter) -> LoadedBatch:
        try:
            size = splitter.count(loaded.share)
        except UsageError:
            if self.plan.ranks > 1:
                raise
            return loaded  # a single rank needs no cut
        rows = self.plan.rows(size)
        if self.plan.same_shapes and splitter.is_ragged:
            ranges = row_ranges(size, self.plan.ranks)
            equal_share((splitter.cut(loaded.share, own) for own in ranges), 0)  # only as a check
        share = loaded.share if rows == range(size) else splitter.cut(loaded.share, rows)
        return loaded._replace(share=share, size=size, rows=rows)

    def _can_sync(self) -> bool:
        return self._loop_synced

    def _with_shared_rng(self, loader: Any, source: Iterable[Any], own: list[Any]) -> Iterator[Any]:
        assert self.plan.sharing is not None
        rng = SharedRNG(self.plan.sharing.group, [*GLOBAL, *own])
        with rng.rank0_rng():
            batches = iter(source)
            batch = next(batches, _END)
        if has_fixed_order(loader):
            rng.unshare_globals()
        while batch is not _END:
            yield batch
            if rng.drew and self._loop_synced:
                rng.broadcast()  # the loop may have drawn from the same generators
            with rng.rank0_rng():
                batch = next(batches, _END)


class PaddedLoader:
    """This rank's share of each batch. A rank that is left none repeats the last example.

    With `same_size`, that example also fills a short share, which then needs no graph of its own.

    Attributes:
        sizes: for each share so far, its rows and how many of those are real, if they are known.
        latest: the same for the share that was read last.
    """

    def __init__(self, source: LoaderSource, plan: ReadPlan, same_size: bool) -> None:
        self._source, self._plan, self._same_size = source, plan, same_size
        self._largest_share = 0
        self.sizes: list[tuple[int, int] | None] = []
        self.latest: tuple[int, int] | None = None

    def measure(self) -> int:
        """Read all batches, for a device that must know their number and size beforehand."""
        if isinstance(self._source, Iterator):  # it lasts one epoch
            self._source = list(self._source)
        return sum(1 for _ in self)

    def make_loader(self) -> PaddedLoader:
        """Itself. Unlike a lambda, this method can be pickled for a cluster's workers."""
        return self

    def __iter__(self) -> Iterator[Any]:
        plan = self._plan._replace(same_shapes=False, same_padding=False, pick=self._rows)
        reader = EpochReader(self._source, plan)
        for number, batch in enumerate(reader.read(reader.loader())):
            size = batch.size
            self.latest = None if size is None else (len(batch.rows), len(self._own(size)))
            self.sizes[number : number + 1] = [self.latest]
            yield batch.share

    def _own(self, size: int) -> range:
        per_rank = -(-size // self._plan.ranks)
        return range(size)[self._plan.rank * per_rank :][:per_rank]

    def _rows(self, size: int) -> Sequence[int]:
        own = self._own(size)
        self._largest_share = max(self._largest_share, -(-size // self._plan.ranks))
        lacking = (self._largest_share if self._same_size else 1) - len(own)
        return [*own, *[size - 1] * lacking] if lacking > 0 and size else own


def prefetched(
    loader: Any, batches: Iterator[LoadedBatch], upload: Callable[[Any], Any]
) -> Iterator[LoadedBatch]:
    """`batches`, with each share uploaded as the one before it is given.

    It reads ahead only where no loop could tell, so the numbers and the saved positions are
    those of any other backend.
    """
    waiting: list[LoadedBatch] = []
    try:
        for batch in itertools.islice(batches, _safe_prefetch_count(loader)):
            waiting.append(batch._replace(share=upload(batch.share)))
            if waiting[1:]:
                yield waiting.pop(0)
    except Exception:
        yield from waiting  # the error belongs to the batch after it
        raise
    yield from waiting
    yield from batches


def _safe_prefetch_count(loader: Any) -> int:
    """How many batches can be read early, with no RNG or user code in this process."""
    if not (is_indexed(loader) and has_fixed_order(loader) and loader.num_workers):
        return 0
    if getattr(sampler_of(loader), "replacement", False):
        return 0
    # Workers run ahead, and a sampler draws once more as they reach its end.
    return max(0, len(loader) - loader.num_workers * (loader.prefetch_factor or 2) - 1)
