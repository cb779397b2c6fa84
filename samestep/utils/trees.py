"""Walks nested lists, tuples, mappings and objects."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


def items_of(value: object) -> dict[Any, Any] | None:
    """What a container holds, by key or by index. None if it is not a container."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return dict(value.items()) if isinstance(value, Mapping) else None


def with_items(container: Any, items: dict[Any, Any]) -> Any:
    """A new container with other `items`. It keeps its type, if that can be copied safely."""
    if not isinstance(container, Mapping):
        values = list(items.values())
        try:
            return getattr(container, "_make", type(container))(values)  # named tuples have `_make`
        except TypeError:
            return values if isinstance(container, list) else tuple(values)
    if type(container) is not dict and isinstance(container, dict | UserDict):
        with contextlib.suppress(Exception):  # it may be frozen, or answer to any attribute
            new = copy.copy(container)
            attributes = getattr(new, "__dict__", {})
            for key, item in items.items():
                if key in attributes and attributes[key] is container[key]:  # as in an AttrDict
                    attributes[key] = item
                new[key] = item
            return new
    return items


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of nested containers, with `function` applied to their tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if (items := items_of(value)) is None:
        return value
    return with_items(value, {key: map_tensors(function, item) for key, item in items.items()})


def leaves(value: object, depth: float = float("inf")) -> Iterator[tuple[Path, Any]]:
    """Every leaf at most `depth` containers deep, with the path of keys that leads to it."""
    items = items_of(list(value) if isinstance(value, deque) else value)
    if items is None:
        yield (), value
    elif depth:
        for key, item in items.items():
            for path, leaf in leaves(item, depth - 1):
                yield (key, *path), leaf


def tensors_in(value: object) -> Iterator[Tensor]:
    """The tensors in nested containers. It builds no paths, since tracers call it very often."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def attributes_of(value: Any) -> Mapping[str, Any]:
    """The attributes in `__dict__` and then `__slots__`. No code of the object's class runs."""
    held: Mapping[str, Any] = {}
    with contextlib.suppress(AttributeError):
        is_class = issubclass(type(value), type)
        held = vars(value) if is_class else object.__getattribute__(value, "__dict__")
    slots = {}
    for name, member in _slots_of(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):  # never set
            slots[name] = member.__get__(value)
    return {**held, **slots} if slots else held


@functools.cache
def _slots_of(cls: type) -> list[tuple[str, Any]]:
    members = (m for base in cls.__mro__ if "__slots__" in vars(base) for m in vars(base).items())
    return [member for member in members if isinstance(member[1], types.MemberDescriptorType)]
