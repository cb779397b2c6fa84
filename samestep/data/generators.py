"""Finds the random generators that a loader may draw from, and reads and sets their states."""

from __future__ import annotations

import contextlib
import functools
import json
import random
import types
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from samestep.data.batch_tree import attributes_of
from samestep.utils.trees import items_of

#: torch's, Python's and numpy's. The last two modules have the methods of their generators.
GLOBAL: tuple[Any, ...] = (torch.default_generator, random, np.random)

Snapshot = list[list[Any]]  # the kind and the state of each of some generators

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_NO_HOLDERS = (torch.Tensor, np.ndarray, types.ModuleType, str, bytes, int, float, type(None))
# The search must cost little beside a dataset of any size.
_MAX_OBJECTS = 2000
_MAX_ITEMS = 100


def state_of(generator: Any) -> Any:
    """A state that `==` can compare and JSON can hold."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if generator is random or isinstance(generator, random.Random):
        version, words, gaussian = generator.getstate()
        return [version, list(words), gaussian]
    is_new = isinstance(generator, np.random.Generator)
    return _plain(generator.bit_generator.state if is_new else generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    """Undo `state_of`."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def kind_of(generator: Any) -> str:
    """Equal for generators that can take each other's states."""
    details = getattr(generator, "device", None), getattr(generator, "bit_generator", None)
    return (
        f"{type(generator).__name__} {getattr(details[0], 'type', '')} {type(details[1]).__name__}"
    )


def snapshot(generators: Sequence[Any]) -> Snapshot:
    """Their states."""
    return [[kind_of(generator), state_of(generator)] for generator in generators]


def restore(generators: Sequence[Any], states: Snapshot | None) -> None:
    """Undo `snapshot`, for those that are of the kind that was in their place."""
    for generator, (kind, state) in zip(generators, states or (), strict=False):
        if kind == kind_of(generator):
            set_state(generator, state)


@contextlib.contextmanager
def put_back(generators: Sequence[Any] = GLOBAL) -> Iterator[None]:
    """The generators are afterwards as if the block had drawn nothing."""
    states = snapshot(generators)
    try:
        yield
    finally:
        restore(generators, states)


def pack(states: Snapshot | None) -> torch.Tensor:
    """Bytes, since a manifest should not hold thousands of numbers for each rank."""
    packed = zlib.compress(json.dumps(states).encode(), 1)
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


def unpack(packed: torch.Tensor) -> Snapshot | None:
    """Undo `pack`."""
    try:
        states: Snapshot | None = json.loads(zlib.decompress(packed.cpu().numpy().tobytes()))
    except (AttributeError, zlib.error) as error:
        raise ValueError("Its random states cannot be read.") from error
    return states


def generators_in(root: object, not_through: object = None) -> list[Any]:
    """The private generators that `root` refers to, nearest first."""
    found, queue, seen = [], deque([root]), {id(root): root, id(not_through): not_through}
    # `random.shuffle` and its like are methods of the global generators.
    methods: list[Any] = [random.random, np.random.random]
    seen |= {id(owner): owner for owner in (*GLOBAL, *(method.__self__ for method in methods))}
    while queue:
        holder = queue.popleft()
        if isinstance(holder, _KINDS):
            if not isinstance(holder, random.SystemRandom):  # which has no state
                found.append(holder)
            continue
        for held in _referents(holder) if len(seen) < _MAX_OBJECTS else ():
            if id(held) not in seen and not issubclass(type(held), _NO_HOLDERS):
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
        kind = holder if isinstance(holder, type) else type(holder)
        yield from (getattr(kind, name, None) for name in ("__iter__", "__next__"))


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
