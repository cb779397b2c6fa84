"""Reads and sets the RNG states of torch, Python and numpy."""

from __future__ import annotations

import contextlib
import json
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

#: The global RNGs. The modules `random` and `np.random` have the methods of a generator.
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
    device, bits = getattr(generator, "device", None), getattr(generator, "bit_generator", None)
    return f"{type(generator).__name__} {getattr(device, 'type', '')} {type(bits).__name__}"


def snapshot(generators: Sequence[Any]) -> Snapshot:
    return [[kind_of(generator), state_of(generator)] for generator in generators]


def restore(generators: Sequence[Any], states: Snapshot | None) -> None:
    """Undo `snapshot`. A generator is skipped if the state at its index is of another kind."""
    for generator, (kind, state) in zip(generators, states or (), strict=False):
        if kind == kind_of(generator):
            set_state(generator, state)


@contextlib.contextmanager
def put_back(generators: Sequence[Any] = GLOBAL) -> Iterator[None]:
    """Restore the generators after the block, as if it had drawn nothing."""
    states = snapshot(generators)
    try:
        yield
    finally:
        restore(generators, states)


def pack(states: Snapshot | None) -> torch.Tensor:
    """The states as compressed bytes. A manifest should not hold thousands of numbers a rank."""
    packed = zlib.compress(json.dumps(states).encode(), 1)
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


def unpack(packed: torch.Tensor) -> Snapshot | None:
    try:
        states: Snapshot | None = json.loads(zlib.decompress(packed.cpu().numpy().tobytes()))
    except (AttributeError, zlib.error) as error:
        raise ValueError("The saved RNG states cannot be read.") from error
    return states


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
