"""An epoch of a map-style `DataLoader`, in which a rank loads only its own examples."""

from __future__ import annotations

import dataclasses
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.weak import WeakIdKeyDictionary

from samestep._errors import UsageError
from samestep.data.consistency import require_indices_used, same_rng_states
from samestep.data.digests import checksum
from samestep.data.loaders import IN_MEMORY
from samestep.data.read_plan import LoadedBatch, ReadPlan, Resume
from samestep.data.splitting import collate_equally
from samestep.data.workers import Task, WorkerHooks, copy_with, example_generators
from samestep.utils.rng import GLOBAL, Snapshot, put_back, restore, snapshot


class _WorkerSampler:
    """The batch sampler that workers see, which outlasts an epoch if they do."""

    tasks: Callable[[], Iterable[Any]] = tuple

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks())


@dataclasses.dataclass
class WorkerPool:
    """A loader's workers.

    Attributes:
        iterator: torch's, if they persist.
        age: the epochs that persistent workers have begun.
        states: each one's RNG states after its latest batch.
        stale: the processes do not hold those states, or not in that order.
    """

    iterator: Any = None
    age: int = 0
    states: list[str | None] = dataclasses.field(default_factory=list)
    stale: bool = False
    sampler: _WorkerSampler = dataclasses.field(default_factory=_WorkerSampler)


_pools = WeakIdKeyDictionary()  # by loader, and then by use


def pool_of(loader: Any, plan: ReadPlan) -> WorkerPool:
    """The pool that has served `loader` before, if its workers persist."""
    if not getattr(loader, "persistent_workers", False):
        return WorkerPool()
    use: tuple[int, ...] = plan.rank, plan.ranks, plan.seeded, plan.same_shapes, plan.same_padding
    use += not plan.split, not plan.pick
    pool: WorkerPool = _pools.setdefault(loader, {}).setdefault(use, WorkerPool())
    return pool


class IndexedEpoch:
    """Uses the RNGs as `iter(loader)` would, but loads through a copy of the loader.

    Args:
        agreed: makes the sampler's batches the same on all ranks.
    """

    def __init__(
        self,
        loader: Any,
        plan: ReadPlan,
        resume: Resume | None,
        agreed: Callable[[Iterator[Any]], Iterator[Any]] = iter,
    ) -> None:
        self._loader, self._plan, self._resume, self._agreed = loader, plan, resume, agreed
        self._pool, self._workers = pool_of(loader, plan), loader.num_workers
        pads = plan.same_padding and loader.collate_fn is not default_collate
        self._collate, self._loads_all = loader.collate_fn, plan.split is not None or pads
        if pads and plan.split is None:
            options = plan.rank, plan.ranks, plan.same_shapes
            self._collate = partial(collate_equally, loader.collate_fn, *options)
        self._skipped = self._seed = 0
        self._expected: deque[LoadedBatch | UsageError] = deque()  # one for each pending task
        private = example_generators(loader.dataset, loader.collate_fn) if plan.seeded else []
        is_own = plan.sharing is not None and not same_rng_states(plan.sharing.group, private)
        self._seeds_private, self._private = not is_own, [] if is_own else private
        self._loop_states: Snapshot | None = None  # set aside while examples are loaded

    def __iter__(self) -> Iterator[LoadedBatch]:
        loader, pool, plan = self._loader, self._pool, self._plan
        if self._resume is not None:
            self._prepare(self._resume)
        if not pool.age:
            pool.states = pool.states if pool.stale else [None] * self._workers
        state = (loader.generator or torch.default_generator).get_state().numpy().tobytes()
        self._seed = zlib.crc32(state) + pool.age  # persistent workers draw nothing for an epoch
        batches = self._start(self._open)
        tasks, pool.age, pool.stale = self._tasks, pool.age + 1, bool(self._skipped)
        try:
            for number in itertools.count():
                if not self._workers and number < self._skipped:
                    self._expected += map(_skipped, itertools.islice(self._indices, 1))
                try:
                    batch = None if number < self._skipped else next(batches, None)
                finally:
                    restore([*GLOBAL, *self._private], self._loop_states)
                    self._loop_states = None
                if not self._expected:
                    return
                if isinstance(loaded := self._expected.popleft(), UsageError):
                    raise loaded
                if self._workers and number >= self._skipped:
                    batch, pool.states[number % self._workers] = batch  # type: ignore[misc]
                if plan.sharing and not (number or self._skipped or plan.split or plan.pick):
                    require_indices_used(plan.sharing.group, loader, batch, self._first_indices)
                yield loaded._replace(share=batch, workers=tuple(pool.states))
        finally:
            tasks.close()  # persistent workers would keep the loader alive

    def _prepare(self, resume: Resume) -> None:
        pool = self._pool
        pool.age = resume.age if self._loader.persistent_workers else 0
        pool.states = [*resume.workers, *[None] * self._workers][: self._workers]
        reread = resume.reread or (None in pool.states and not pool.age)
        self._skipped = 0 if reread else resume.skipped
        pool.stale = bool(pool.age or self._skipped)
        if not pool.age:
            pool.iterator = None
        elif pool.iterator is None:  # the saved run drew their seed in an earlier epoch
            with put_back([*GLOBAL, *filter(None, [self._loader.generator])]):
                self._start(tuple)

    def _start(self, tasks: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        pool, hooks = self._pool, {"collate_fn": self._collate}
        if self._workers:
            worker = WorkerHooks(self._loader.worker_init_fn, self._collate, self._plan.seeded)
            hooks = {"collate_fn": worker.collate, "worker_init_fn": worker.start}
        sampler = {"batch_sampler": pool.sampler, "_iterator": pool.iterator, "in_order": True}
        pool.sampler.tasks = tasks
        try:
            batches: Iterator[Any] = iter(copy_with(self._loader, **sampler, **hooks))
        finally:
            del pool.sampler.tasks
        pool.iterator = batches if self._loader.persistent_workers else None
        return batches

    def _open(self) -> Iterator[Any]:
        self._indices = self._agreed(iter(self._loader.batch_sampler))
        self._tasks = self._tasks_for(self._indices)
        return self._tasks

    def _tasks_for(self, batches: Iterator[Any]) -> Generator[Any]:
        workers, skipped = self._workers, self._skipped
        states = list(self._pool.states) if self._pool.stale else None
        if workers:  # they are given tasks before any batch is asked for
            self._expected += map(_skipped, itertools.islice(batches, skipped))
        for number, indices in enumerate(batches, start=skipped):
            indices = indices if hasattr(indices, "__getitem__") else list(indices)
            size = len(indices)
            if not number:
                self._first_indices = list(indices)[:1]
            try:
                rows = range(size) if self._plan.split else self._plan.rows(size)
            except UsageError as error:  # raised when this batch is reached
                self._expected.append(error)
                return
            self._expected.append(LoadedBatch(None, _digest(indices), size, rows))
            rows = range(size) if self._loads_all else rows
            task = Task(
                indices if rows == range(size) else [indices[row] for row in rows],
                self._seeds(number, rows) if self._plan.seeded else (),
                states[number % workers] if states and number < skipped + workers else None,
                self._seeds_private,
            )
            if task.seeds and not workers:
                self._loop_states = snapshot([*GLOBAL, *self._private])
            yield task if workers else task.begin(self._private)

    def _seeds(self, number: int, rows: Sequence[int]) -> list[int]:
        in_memory = type(self._loader.dataset) in IN_MEMORY
        if in_memory and self._collate is default_collate:
            return []
        positions = [-2 - min(rows, default=0), *(() if in_memory else rows)]
        return [hash((self._seed, number, position)) % 2**32 for position in positions]


def _digest(indices: Any) -> list[float]:
    plain = all(type(index) is int for index in indices)
    return [hash(tuple(indices)) % 2**32 if plain else checksum(list(indices))]


def _skipped(indices: Any) -> LoadedBatch:
    return LoadedBatch(None, _digest(list(indices)))
