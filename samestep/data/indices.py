"""A pass over a map-style `DataLoader`, in which a rank loads only the examples that it gets."""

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
from samestep.data.consistency import draw_alike, require_indices_heeded
from samestep.data.digests import checksum
from samestep.data.equal_shapes import collate_equally
from samestep.data.loaders import STORED
from samestep.data.read_plan import LoadedBatch, ReadPlan, Resume
from samestep.data.workers import Task, WorkerHooks, altered, generators_of_examples
from samestep.utils.rng import GLOBAL, Snapshot, put_back, restore, snapshot


class _WorkerSampler:
    """The batch sampler that workers see, which outlasts a pass if they do."""

    tasks: Callable[[], Iterable[Any]] = tuple

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks())


@dataclasses.dataclass
class Crew:
    """A loader's workers.

    Attributes:
        iterator: torch's, if they persist.
        age: the passes that they have then begun.
        states: each one's RNG states after its latest batch.
        misplaced: the processes do not hold those states, or not in that order.
    """

    iterator: Any = None
    age: int = 0
    states: list[str | None] = dataclasses.field(default_factory=list)
    misplaced: bool = False
    sampler: _WorkerSampler = dataclasses.field(default_factory=_WorkerSampler)


_crews = WeakIdKeyDictionary()  # by loader, and then by use


def crew_of(loader: Any, plan: ReadPlan) -> Crew:
    """The one that has served `loader` before, if its workers persist."""
    if not getattr(loader, "persistent_workers", False):
        return Crew()
    use: tuple[int, ...] = plan.rank, plan.ranks, plan.seeded, plan.same_shapes, plan.same_padding
    use += not plan.split, not plan.pick
    crew: Crew = _crews.setdefault(loader, {}).setdefault(use, Crew())
    return crew


class IndexedEpoch:
    """Draws as `iter(loader)` would, but has a copy of the loader load.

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
        self._crew, self._workers = crew_of(loader, plan), loader.num_workers
        pads = plan.same_padding and loader.collate_fn is not default_collate
        self._collate, self._loads_all = loader.collate_fn, plan.split is not None or pads
        if pads and plan.split is None:
            self._collate = partial(
                collate_equally, loader.collate_fn, plan.rank, plan.ranks, plan.same_shapes
            )
        self._skipped = self._seed = 0
        self._expected: deque[LoadedBatch | UsageError] = deque()  # what each task is to become
        private = generators_of_examples(loader.dataset, loader.collate_fn) if plan.seeded else []
        is_own = plan.sharing is not None and not draw_alike(plan.sharing.group, private)
        self._seeds_private, self._private = not is_own, [] if is_own else private
        self._of_loop: Snapshot | None = None  # the generators, while they serve examples

    def __iter__(self) -> Iterator[LoadedBatch]:
        loader, crew = self._loader, self._crew
        if self._resume is not None:
            self._prepare(self._resume)
        if not crew.age:
            crew.states = crew.states if crew.misplaced else [None] * self._workers
        state = (loader.generator or torch.default_generator).get_state().numpy().tobytes()
        self._seed = zlib.crc32(state) + crew.age  # persistent workers draw nothing for a pass
        batches = self._start(self._open)
        tasks, crew.age, crew.misplaced = self._tasks, crew.age + 1, bool(self._skipped)
        try:
            for number in itertools.count():
                if not self._workers and number < self._skipped:
                    self._expected += map(_skipped, itertools.islice(self._indices, 1))
                try:
                    batch = None if number < self._skipped else next(batches, None)
                finally:
                    restore([*GLOBAL, *self._private], self._of_loop)
                    self._of_loop = None
                if not self._expected:
                    return
                if isinstance(read := self._expected.popleft(), UsageError):
                    raise read
                if self._workers and number >= self._skipped:
                    batch, crew.states[number % self._workers] = batch  # type: ignore[misc]
                if (plan := self._plan).sharing and not (
                    number or self._skipped or plan.split or plan.pick
                ):
                    require_indices_heeded(plan.sharing.group, loader, batch, self._first_indices)
                yield read._replace(share=batch, workers=tuple(crew.states))
        finally:
            tasks.close()  # persistent workers would keep the loader alive

    def _prepare(self, resume: Resume) -> None:
        crew = self._crew
        crew.age = resume.age if self._loader.persistent_workers else 0
        crew.states = [*resume.workers, *[None] * self._workers][: self._workers]
        reread = resume.reread or (None in crew.states and not crew.age)
        self._skipped = 0 if reread else resume.skipped
        crew.misplaced = bool(crew.age or self._skipped)
        if not crew.age:
            crew.iterator = None
        elif crew.iterator is None:  # the saved run drew their seed in an earlier pass
            with put_back([*GLOBAL, *filter(None, [self._loader.generator])]):
                self._start(tuple)

    def _start(self, tasks: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        crew, hooks = self._crew, {"collate_fn": self._collate}
        if self._workers:
            reporter = WorkerHooks(self._loader.worker_init_fn, self._collate, self._plan.seeded)
            hooks = {"collate_fn": reporter.collate, "worker_init_fn": reporter.start}
        sampler = {"batch_sampler": crew.sampler, "_iterator": crew.iterator, "in_order": True}
        crew.sampler.tasks = tasks
        try:
            batches: Iterator[Any] = iter(altered(self._loader, **sampler, **hooks))
        finally:
            del crew.sampler.tasks
        crew.iterator = batches if self._loader.persistent_workers else None
        return batches

    def _open(self) -> Iterator[Any]:
        self._indices = self._agreed(iter(self._loader.batch_sampler))
        self._tasks = self._tasks_for(self._indices)
        return self._tasks

    def _tasks_for(self, batches: Iterator[Any]) -> Generator[Any]:
        workers, skipped = self._workers, self._skipped
        states = list(self._crew.states) if self._crew.misplaced else None
        if workers:  # they are given tasks before any batch is asked for
            self._expected += map(_skipped, itertools.islice(batches, skipped))
        for number, indices in enumerate(batches, start=skipped):
            indices = indices if hasattr(indices, "__getitem__") else list(indices)
            size = len(indices)
            if not number:
                self._first_indices = list(indices)[:1]
            try:
                rows = range(size) if self._plan.split else self._plan.rows(size)
            except UsageError as error:  # it is raised in its turn
                self._expected.append(error)
                return
            self._expected.append(LoadedBatch(None, _mark(indices), size, rows))
            rows = range(size) if self._loads_all else rows
            task = Task(
                indices if rows == range(size) else [indices[row] for row in rows],
                self._seeds(number, rows) if self._plan.seeded else (),
                states[number % workers] if states and number < skipped + workers else None,
                self._seeds_private,
            )
            if task.seeds and not workers:
                self._of_loop = snapshot([*GLOBAL, *self._private])
            yield task if workers else task.begin(self._private)

    def _seeds(self, number: int, rows: Sequence[int]) -> list[int]:
        stored = type(self._loader.dataset) in STORED
        if stored and self._collate is default_collate:
            return []
        places = [-2 - min(rows, default=0), *(() if stored else rows)]
        return [hash((self._seed, number, place)) % 2**32 for place in places]


def _mark(indices: Any) -> list[float]:
    plain = all(type(index) is int for index in indices)
    return [hash(tuple(indices)) % 2**32 if plain else checksum(list(indices))]


def _skipped(indices: Any) -> LoadedBatch:
    return LoadedBatch(None, _mark(list(indices)))
