"""Passes over a loader, on one rank alone or on several together."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from samestep._errors import UsageError
from samestep.data.consistency import audited, shared_indices
from samestep.data.digests import sketch
from samestep.data.equal_shapes import copied, equal_share, runs
from samestep.data.generators import generators_in
from samestep.data.indices import IndexedEpoch
from samestep.data.loaders import LoaderSource, is_indexed, is_settled, open_loader, sampler_of
from samestep.data.read_plan import LoadedBatch, ReadPlan, Resume
from samestep.data.shuffling import SharedDraws
from samestep.data.splitting import BatchSplitter, require_rows_of_examples
from samestep.utils.rng import GLOBAL

_END = object()


class Epochs:
    """Gives this rank its share of batches that are the same on all ranks.

    The ranks meet as a pass begins. After that any of them may leave, so they meet again only
    where the loop has just made them meet anyway.

    Attributes:
        opened: what the source has made already, to serve first.
    """

    def __init__(self, source: LoaderSource, plan: ReadPlan) -> None:
        self.source, self.plan = source, plan
        self.opened: list[Iterable[Any]] = []
        self._loader: Iterable[Any] | None = None
        self._before_loop: int | None = None  # the count of collectives as the loop took a batch
        self._met = False  # it has run one since

    def loader(self) -> Iterable[Any]:
        """The one for the next pass."""
        if self._loader is None or isinstance(self._loader, Iterator):  # that serves one pass
            with contextlib.ExitStack() as stack:
                if self.plan.sharing is not None and callable(self.source):
                    generators = [*GLOBAL, *generators_in(self.source)]
                    stack.enter_context(
                        SharedDraws(self.plan.sharing.group, generators).rank0_rng()
                    )
                self._loader = self.opened.pop() if self.opened else open_loader(self.source)
        return self._loader

    def read(self, loader: Any, resume: Resume | None = None) -> Iterator[LoadedBatch]:
        """One pass."""
        sharing = None if is_settled(loader) else self.plan.sharing
        for read in self._read(loader, resume):
            self._before_loop = sharing and sharing.collectives()
            yield read
            self._met = sharing is not None and sharing.collectives() != self._before_loop

    def _read(self, loader: Any, resume: Resume | None) -> Iterator[LoadedBatch]:
        self._met = False
        plan, skipped = self.plan, resume.skipped if resume else 0
        sampler = sampler_of(loader)
        if plan.sharing and isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise UsageError(
                "The loader's DistributedSampler gives each rank its own rows already, so "
                "splitting its batches would drop most of them. Pass sharded=True to batches, "
                "and give evaluate a loader without a DistributedSampler."
            )
        if not is_indexed(loader):
            yield from self._cut(loader, skipped)
            return
        if plan.seeded and resume and resume.reread:
            plan = plan._replace(seeded=False)  # as the pass was begun
        if plan.sharing is None:
            reads: Iterable[LoadedBatch] = IndexedEpoch(loader, plan, resume)
        else:
            agreed = partial(shared_indices, plan.sharing.group, loader, may_meet=self._may_meet)
            orderers = generators_in([loader.generator, loader.batch_sampler], loader.dataset)
            reads = self._drawn_alike(loader, IndexedEpoch(loader, plan, resume, agreed), orderers)
        for number, read in enumerate(reads):
            is_whole = plan.split is not None and number >= skipped
            yield self._split(read) if is_whole else read

    def skip(self, loader: Iterable[Any]) -> None:
        """Spend a pass as cheaply as will do for a loader that counts them."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            deque(() if isinstance(loader, Iterator) else loader, maxlen=0)
        elif loader.persistent_workers and not is_indexed(loader):
            deque(loader, maxlen=0)
        elif not is_settled(loader):
            deque(loader._index_sampler, maxlen=0)  # noqa: SLF001

    def rejoin(self) -> None:
        """Hear that every rank has set its generators, as a loop may."""
        self._before_loop = None

    def _cut(self, loader: Iterable[Any], skipped: int) -> Iterator[LoadedBatch]:
        plan, splitter, batches = self.plan, BatchSplitter(loader), loader
        if plan.sharing is not None:
            batches = self._drawn_alike(loader, loader, generators_in(loader))
            batches = audited(plan.sharing.group, batches, self._may_meet)
        for number, batch in enumerate(batches):
            read = LoadedBatch(batch, [] if number and is_settled(loader) else sketch(batch))
            if number >= skipped and plan.split is not None:
                read = self._split(read)
            elif number >= skipped and (plan.ranks > 1 or plan.pick):
                read = self._by_rule(read, splitter)
                if not number and not plan.pick:
                    require_rows_of_examples(loader, read.size)
            yield read

    def _split(self, read: LoadedBatch) -> LoadedBatch:
        split, rank, ranks = self.plan.split, self.plan.rank, self.plan.ranks
        assert split is not None
        if self.plan.same_shapes:
            share = equal_share((split(copied(read.share), r, ranks) for r in range(ranks)), rank)
        else:
            share = split(copied(read.share) if self.plan.same_padding else read.share, rank, ranks)
        return read._replace(share=share, size=None, whole=read.share)

    def _by_rule(self, read: LoadedBatch, splitter: BatchSplitter) -> LoadedBatch:
        try:
            size = splitter.count(read.share)
        except UsageError:
            if self.plan.ranks > 1:
                raise
            return read  # one rank can do with a batch as it is
        rows = self.plan.rows(size)
        if self.plan.same_shapes and splitter.is_ragged:
            equal_share((splitter.cut(read.share, run) for run in runs(size, self.plan.ranks)), 0)
        share = read.share if rows == range(size) else splitter.cut(read.share, rows)
        return read._replace(share=share, size=size, rows=rows)

    def _may_meet(self) -> bool:
        return self._met

    def _drawn_alike(self, loader: Any, source: Iterable[Any], own: list[Any]) -> Iterator[Any]:
        assert self.plan.sharing is not None
        draws = SharedDraws(self.plan.sharing.group, [*GLOBAL, *own])
        with draws.rank0_rng():
            batches = iter(source)
            batch = next(batches, _END)
        if is_settled(loader):
            draws.leave_out_globals()
        while batch is not _END:
            yield batch
            if draws.drew and self._met:
                draws.follow_first_rank()  # the loop may have drawn from the same generators
            with draws.rank0_rng():
                batch = next(batches, _END)


class Padded:
    """This rank's share of each batch. A rank that is left none repeats the last example.

    With `same_size`, that example also fills a short share, which then needs no graph of its own.

    Attributes:
        sizes: for each share so far, its rows and how many of those are real, if they are known.
        latest: the same for the share that was read last.
    """

    def __init__(self, source: LoaderSource, plan: ReadPlan, same_size: bool) -> None:
        self._source, self._plan, self._same_size = source, plan, same_size
        self._most = 0
        self.sizes: list[tuple[int, int] | None] = []
        self.latest: tuple[int, int] | None = None

    def measure(self) -> int:
        """Read all batches, for a device that must know their number and size beforehand."""
        if isinstance(self._source, Iterator):  # that serves one pass
            self._source = list(self._source)
        return sum(1 for _ in self)

    def again(self) -> Padded:
        """Itself, for use as the function that makes a loader."""
        return self

    def __iter__(self) -> Iterator[Any]:
        plan = self._plan._replace(same_shapes=False, same_padding=False, pick=self._rows)
        passes = Epochs(self._source, plan)
        for number, read in enumerate(passes.read(passes.loader())):
            self.latest = None if read.size is None else (len(read.rows), len(self._own(read.size)))
            self.sizes[number : number + 1] = [self.latest]
            yield read.share

    def _own(self, size: int) -> range:
        each = -(-size // self._plan.ranks)
        return range(size)[self._plan.rank * each :][:each]

    def _rows(self, size: int) -> Sequence[int]:
        own = self._own(size)
        self._most = max(self._most, -(-size // self._plan.ranks))
        lacking = (self._most if self._same_size else 1) - len(own)
        return [*own, *[size - 1] * lacking] if lacking > 0 and size else own
