"""Finds the RNGs that a loader may use, and has it draw rank 0's numbers on every rank."""

from __future__ import annotations

import contextlib
import functools
import random
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from samestep.distributed.collectives import Group
from samestep.distributed.objects import broadcast_json
from samestep.utils.rng import GLOBAL, kind_of, set_state, state_of
from samestep.utils.trees import attributes_of, items_of

_RNG_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_LEAF_TYPES = (torch.Tensor, np.ndarray, types.ModuleType, str, bytes, int, float, type(None))
# The search must cost little beside a dataset of any size.
_MAX_OBJECTS = 2000
_MAX_ITEMS = 100


def generators_in(root: object, excluding: object = None) -> list[Any]:
    """The private generators that `root` refers to, nearest first. That order is saved."""
    found, queue, seen = [], deque([root]), {id(root): root, id(excluding): excluding}
    # `random.shuffle` and its like are methods of the global generators.
    methods: list[Any] = [random.random, np.random.random]
    seen |= {id(owner): owner for owner in (*GLOBAL, *(method.__self__ for method in methods))}
    while queue:
        holder = queue.popleft()
        if isinstance(holder, _RNG_TYPES):
            if not isinstance(holder, random.SystemRandom):  # which has no state
                found.append(holder)
            continue
        for held in _referents(holder) if len(seen) < _MAX_OBJECTS else ():
            if id(held) not in seen and not issubclass(type(held), _LEAF_TYPES):
                seen[id(held)] = held
                queue.append(held)
    return found


def _referents(holder: Any) -> Iterator[object]:
    if isinstance(holder, list | tuple | dict) and len(holder) <= _MAX_ITEMS:
        yield from (items_of(holder) or {}).values()
    if isinstance(holder, functools.partial):
        yield from (holder.func, holder.args, holder.keywords)
    elif isinstance(holder, types.MethodType | types.BuiltinMethodType):
        yield from (holder.__self__, getattr(holder, "__func__", None))
    elif isinstance(holder, types.GeneratorType) and (frame := holder.gi_frame):
        yield from (*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names))
    elif isinstance(holder, types.FunctionType):
        if not (holder.__module__ or "").startswith(("torch.", "numpy.", "samestep.")):
            yield from (holder.__defaults__, *map(holder.__globals__.get, holder.__code__.co_names))
            for cell in holder.__closure__ or ():
                with contextlib.suppress(ValueError):  # not assigned yet
                    yield cell.cell_contents
    else:
        yield from list(attributes_of(holder).values())
        cls = holder if isinstance(holder, type) else type(holder)
        yield from (getattr(cls, name, None) for name in ("__iter__", "__next__"))


class SharedRNG:
    """A state for each of some generators, which is the same on all ranks.

    A generator that is in that state already advances with it, as it would on one rank.
    Any other is given that state while the loader runs, and is then restored.

    Attributes:
        drew: whether the last `rank0_rng` block drew from a global generator.
    """

    def __init__(self, group: Group, generators: Sequence[Any]) -> None:
        self._group, self._generators = group, list(generators)
        self.drew = False
        self.broadcast()

    def broadcast(self) -> None:
        """Take the states that rank 0's generators have now. It is a collective."""
        kinds = [kind_of(generator) for generator in self._generators]
        self._states = [state_of(generator) for generator in self._generators]
        theirs = broadcast_json(self._group, list(zip(kinds, self._states, strict=True)), "shuffle")
        for index, (mine, (kind, state)) in enumerate(zip(kinds, theirs, strict=False)):
            if kind == mine:
                self._states[index] = state

    def unshare_globals(self) -> None:
        """Let each rank draw its own numbers from the global generators, which come first."""
        del self._generators[: len(GLOBAL)], self._states[: len(GLOBAL)]

    @contextlib.contextmanager
    def rank0_rng(self) -> Iterator[None]:
        """The block draws the same numbers on all ranks, without communicating."""
        own = [state_of(generator) for generator in self._generators]
        for generator, mine, shared in zip(self._generators, own, self._states, strict=True):
            if mine != shared:
                set_state(generator, shared)
        try:
            yield
        finally:
            before, self._states = self._states, [state_of(g) for g in self._generators]
            self.drew = False
            states = zip(self._generators, own, before, self._states, strict=True)
            for generator, mine, old, new in states:
                self.drew |= generator in GLOBAL and new != old
                if mine != old:
                    set_state(generator, mine)
