"""Walks nested lists, tuples and mappings."""

from __future__ import annotations

import contextlib
import copy
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


def items_of(value: object) -> dict[Any, Any] | None:
    """What a container holds, by key or by index. None if it is no container."""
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
    """All that lies at most `depth` containers deep, with the keys that lead to it."""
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
