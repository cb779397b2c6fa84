"""Reads and sets the states of torch's, Python's and numpy's random generators."""

from __future__ import annotations

import contextlib
import json
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

#: torch's, Python's and numpy's. The last two modules have the methods of their generators.
GLOBAL: tuple[Any, ...] = (torch.default_generator, random, np.random)
Snapshot = list[list[Any]]  # the kind and the state of each of some generators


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
        raise ValueError("The saved RNG states cannot be read.") from error
    return states


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
