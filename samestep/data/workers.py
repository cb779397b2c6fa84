"""Seeds each example and tracks RNG states, in a `DataLoader`'s workers or in this process."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from samestep.data.generators import generators_in
from samestep.utils.rng import GLOBAL, put_back, restore, snapshot

_worker_generators: list[Any] = []  # empty outside a worker


def copy_with(loader: Any, **attributes: Any) -> Any:
    """A copy of a `DataLoader`, whose own `setattr` would refuse these."""
    vars(twin := copy.copy(loader)).update(attributes)
    return twin


def example_generators(dataset: Any, collate: Any) -> list[Any]:
    """The private generators that loading a batch may draw from."""
    inner = getattr(dataset, "dataset", None)
    methods = [getattr(type(source), "__getitem__", None) for source in (dataset, inner)]
    return generators_in([dataset, collate, methods])


def _seed(seed: int, private: Sequence[Any]) -> None:
    """Seed the global RNGs, and the `private` ones, which would otherwise repeat on each rank."""
    others = [(generator, hash((seed, index)) % 2**32) for index, generator in enumerate(private)]
    for generator, number in [*((generator, seed) for generator in GLOBAL), *others]:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(number)
        else:
            generator.seed(number)


class _SeededIndices(list[Any]):
    """Seeds the generators as each index is taken, and so before its example is loaded."""

    seeds: Sequence[int]
    private: Sequence[Any]

    def __iter__(self) -> Iterator[Any]:
        for seed, index in zip(self.seeds[1:], super().__iter__(), strict=False):
            _seed(seed, self.private)
            yield index
        _seed(self.seeds[0], self.private)


class Task(NamedTuple):
    """A batch's indices, with what must be set before it is loaded.

    Attributes:
        seeds: none, or one for the collate function and then perhaps one for each example.
        states: those that the worker's generators are to have.
        seeds_private: the seeds are also for the generators that the loader refers to.
    """

    indices: Any
    seeds: Sequence[int] = ()
    states: str | None = None
    seeds_private: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin, tuple(self)  # a worker unpickles its task just before it loads

    def begin(self, private: Sequence[Any] = ()) -> Any:
        """Apply the states and seeds, also to the `private` generators, and give the indices."""
        return _begin(*self, private)


def _begin(
    indices: Any,
    seeds: Sequence[int],
    states: str | None,
    seeds_private: bool,
    private: Sequence[Any] = _worker_generators,
) -> Any:
    if states is not None:
        restore(_worker_generators, json.loads(states))
    private = private if seeds_private else ()
    if seeds:
        _seed(seeds[0], private)
    if seeds[1:]:
        indices = _SeededIndices(indices)
        indices.seeds, indices.private = seeds, private
    return indices


class WorkerHooks:
    """A worker's `worker_init_fn` and `collate_fn`, which sends its RNG states with each batch.

    Those of the global generators are left out if each example is `seeded`.
    """

    def __init__(self, start: Any, collate: Callable[[Any], Any], seeded: bool) -> None:
        self._start, self._collate, self._seeded = start, collate, seeded
        self._complete: bool | None = None

    def start(self, worker: int) -> None:
        if self._start is not None:
            self._start(worker)
        _worker_generators[:] = self._generators()

    def collate(self, examples: Any) -> tuple[Any, str | None]:
        batch = self._collate(examples)
        if self._complete is None:  # a generator that is made on first use cannot be set before
            self._complete = len(self._generators()) == len(_worker_generators)
        return batch, json.dumps(snapshot(_worker_generators)) if self._complete else None

    def _generators(self) -> list[Any]:
        dataset = getattr(get_worker_info(), "dataset", None)
        return [*example_generators(dataset, self._collate), *(() if self._seeded else GLOBAL)]


def read_twice(
    loader: Any, indices: Sequence[Any], summary: Callable[[Any], Any]
) -> Generator[Any]:
    """Each example twice under one seed, in a worker if the loader has any. No RNG advances."""
    tasks = [Task([index], [0]) for index in indices for _ in range(2)]
    workers = min(loader.num_workers, 1)
    options = {"num_workers": workers, "prefetch_factor": 1, "persistent_workers": False}
    sampler = tasks if workers else map(Task.begin, tasks)
    twin = copy_with(loader, batch_sampler=sampler, collate_fn=summary, generator=None, **options)
    with put_back([*GLOBAL, *example_generators(loader.dataset, None)]):
        yield from twin
