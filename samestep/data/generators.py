"""Finds the random generators that a loader may draw from. Saved positions keep their order."""

from __future__ import annotations

import contextlib
import functools
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from samestep.utils.rng import (
    GLOBAL,
)
from samestep.utils.trees import attributes_of, items_of

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_NO_HOLDERS = (torch.Tensor, np.ndarray, types.ModuleType, str, bytes, int, float, type(None))
# The search must cost little beside a dataset of any size.
_MAX_OBJECTS = 2000
_MAX_ITEMS = 100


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
