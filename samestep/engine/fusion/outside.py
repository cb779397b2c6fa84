"""Finds the Python values that a rule reads from elsewhere than its arguments.

A kernel has them as constants, so it is good only for as long as they stay the same.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from collections.abc import Hashable, Iterator, Mapping
from itertools import chain
from numbers import Number
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_PURE = {"torch", "numpy", "samestep", *sys.stdlib_module_names}
_CONTAINERS = list | tuple | set | frozenset


def outside_values(function: object) -> tuple[Hashable, ...]:
    """All that its code might reach by the names in it. Empty if it holds on to nothing."""
    if _is_ours(function):
        return ()
    names: dict[str, None] = {}
    while True:  # each function that is found brings names, which may lead to more
        values: list[Hashable] = []
        before, seen, stack = len(names), {}, [function]
        while stack:
            it = stack.pop()
            if isinstance(it, Number | str | bytes | None):
                values.append(it if it == it else "nan")
            elif isinstance(it, np.ndarray):
                values.append(it.tobytes())
            elif not isinstance(it, Tensor) and id(it) not in seen:
                seen[id(it)] = it
                values += _mark(it)
                stack += _reached_from(it, names)
        if len(names) == before:
            return tuple(values)


def _is_ours(it: Any) -> bool:
    """Whether it is one of samestep's functions, which read only their arguments."""
    is_plain = isinstance(it, FunctionType) and not it.__closure__
    return is_plain and str(it.__module__).startswith("samestep.")


def _mark(it: Any) -> list[Hashable]:
    """Tells one helper or object from another in its place."""
    if isinstance(it, FunctionType):
        return [] if _is_ours(it) else [it.__code__]
    if isinstance(it, ModuleType) or type(it).__module__.startswith("samestep."):
        return []
    return [getattr(it, "__qualname__", type(it).__qualname__)]


def _reached_from(it: Any, names: dict[str, None]) -> Iterator[object]:
    if isinstance(it, Mapping | _CONTAINERS):
        yield from (it.items() if isinstance(it, Mapping) else it)
    elif isinstance(it, functools.partial):
        yield from (it.func, it.args, it.keywords)
    elif isinstance(it, MethodType):
        yield from (it.__func__, it.__self__)
    elif isinstance(it, staticmethod | classmethod | property):
        yield it.fget if isinstance(it, property) else it.__func__
    elif isinstance(it, FunctionType):
        for cell in it.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                yield cell.cell_contents
        if not _is_pure(it.__module__):
            names |= _names_in(it.__code__, "LOAD_ATTR", "LOAD_METHOD")
            yield from (it.__defaults__, it.__kwdefaults__)
            yield from map(it.__globals__.get, _names_in(it.__code__, "LOAD_GLOBAL"))
    elif not (isinstance(it, ModuleType) and _is_pure(it.__name__)):
        yield from _attributes(it, ["__call__", "__wrapped__", *names])


def _attributes(it: Any, names: list[str]) -> Iterator[object]:
    """Without running any code of its own."""
    kinds = it.__mro__ if isinstance(it, type) else type(it).__mro__
    for holder in (getattr(it, "__dict__", {}), *map(vars, kinds[:-1])):
        for name in filter(holder.__contains__, names):
            is_slot = isinstance(holder[name], MemberDescriptorType)
            yield getattr(it, name, None) if is_slot else holder[name]


def _is_pure(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _PURE


@functools.lru_cache(maxsize=256)
def _names_in(code: CodeType, *operations: str) -> dict[str, None]:
    own = [it.argval for it in dis.get_instructions(code) if it.opname in operations]
    inner = (_names_in(it, *operations) for it in code.co_consts if isinstance(it, CodeType))
    return dict.fromkeys(chain(own, *inner))
