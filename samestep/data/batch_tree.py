"""Takes a batch apart, whatever holds it, and puts it together again."""

from __future__ import annotations

import copy
import enum
import os
import types
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils.data import Dataset

from samestep.utils.trees import attributes_of, items_of, map_tensors, with_items

_SCALARS = (str, bytes, bytearray, int, float, complex, type(None), np.generic)
_NEVER_DATA = (torch.Size, enum.Enum, os.PathLike, types.ModuleType, Dataset)
_OBJECT_DEPTH = 5  # an object may refer to a whole program


@dataclass(eq=False)
class BatchNode:
    """One value in a batch.

    Attributes:
        place: how Python would reach it, such as `batch[1]['boxes']`.
        kind: an "array" has rows. A "record" has fields. A "list" has items, which may be
            examples or fields. What is "whole" cannot be divided.
        plain: it is a list, a tuple or a mapping, and only such lead to it.
        items: its parts by key. Scalars are left out.
        attributes: its parts by name.
    """

    value: Any
    place: str
    kind: Literal["array", "record", "list", "whole"] = "whole"
    length: int = 0
    plain: bool = False
    items: dict[Any, BatchNode] = field(default_factory=dict)
    attributes: dict[str, BatchNode] = field(default_factory=dict)

    @property
    def children(self) -> list[BatchNode]:
        return [*self.items.values(), *self.attributes.values()]

    def arrays(self) -> Iterator[BatchNode]:
        """All arrays in it, however deep."""
        if self.kind == "array":
            yield self
        for child in self.children:
            yield from child.arrays()

    def rebuilt(self, function: Callable[[BatchNode], Any]) -> Any:
        """Its value with `function` of each child.

        Plain containers are always new, since loops edit them. An object is new if it changes.
        """
        value = self.value
        items = {key: function(part) for key, part in self.items.items()}
        if self.plain or any(items[key] is not part.value for key, part in self.items.items()):
            value = with_items(value, (_items(value) or {}) | items)
        if type(value) is not type(self.value):  # a mapping that could not be copied
            return value
        for name, part in self.attributes.items():
            if (new := function(part)) is not part.value:
                value = copy.copy(value) if value is self.value else value
                object.__setattr__(value, name, new)  # a dataclass may be frozen
        return value


def take_apart(value: Any, place: str = "batch", owners: tuple[int, ...] = ()) -> BatchNode:
    """`value` as a tree of parts. `owners` are the ids of what it lies in, from an object on."""
    too_far = id(value) in owners or len(owners) > _OBJECT_DEPTH
    if too_far or isinstance(value, _SCALARS + _NEVER_DATA) or callable(value):
        return BatchNode(value, place)
    if isinstance(value, PackedSequence):
        return BatchNode(value, place, "array", int(value.batch_sizes[0]))
    if _is_array(value):
        if not _dimensions(value):
            return BatchNode(value, place)
        length = value.size(0) if isinstance(value, Tensor) else value.shape[0]
        return BatchNode(value, place, "array", length)
    items = _items(value)
    is_list = items is not None and not isinstance(value, Mapping) and not hasattr(value, "_make")
    plain = isinstance(value, list | tuple | Mapping)
    part = BatchNode(value, place, "list" if is_list else "record", len(items or ()))
    part.plain = plain and not owners
    inside = (*owners, id(value))
    names = getattr(value, "_fields", None) if isinstance(value, tuple) else None
    for key, item in (items or {}).items():
        if not isinstance(item, _SCALARS):
            step = f".{names[key]}" if names else f"[{key!r}]"
            part.items[key] = take_apart(item, place + step, owners if part.plain else inside)
    if items is None or isinstance(value, dict | UserDict):
        for name, member in attributes_of(value).items():
            if name not in (items or ()) and not (name == "data" and isinstance(value, UserDict)):
                part.attributes[name] = take_apart(member, f"{place}.{name}", inside)
    return part


def form_of(value: Any) -> object:
    """What all the examples in a list would have in common. Any of them may be None."""
    if isinstance(value, _SCALARS):
        return None if value is None else "text" if isinstance(value, str | bytes) else "number"
    if _is_array(value):
        return _dimensions(value), isinstance(value, Tensor) and value.dtype
    return "list" if isinstance(value, list | tuple) else type(value)


def rows_of(part: BatchNode, rows: slice | list[int]) -> Any:
    """Some rows of an array, or some items of a list."""
    value = part.value
    if part.kind != "array":
        items = list(value)
        picked = items[rows] if isinstance(rows, slice) else [items[row] for row in rows]
        return with_items(value, dict(enumerate(picked)))
    if isinstance(value, PackedSequence):
        padded, lengths = pad_packed_sequence(value, batch_first=True)
        return pack_padded_sequence(padded[rows], lengths[rows], True, value.sorted_indices is None)
    if isinstance(value, Tensor) and value.is_nested:
        parts, places = value.unbind(), np.arange(part.length)[rows]
        return torch.nested.as_nested_tensor([parts[row] for row in places], layout=value.layout)
    if isinstance(value, Tensor) and value.is_sparse:
        return value.index_select(0, torch.arange(part.length)[rows])
    return value[rows]


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` with all its tensors on `device`."""

    def moved(part: BatchNode) -> Any:
        if issubclass(type(part.value), Tensor | PackedSequence):
            return part.value.to(device, non_blocking=part.value.is_pinned())
        return part.rebuilt(moved) if part.kind in ("record", "list") else part.value

    if device.type == "cpu":  # spares the search of objects
        return map_tensors(lambda tensor: tensor.to(device), batch)
    return moved(take_apart(batch))


def _items(value: Any) -> dict[Any, Any] | None:
    return dict(enumerate(value)) if isinstance(value, Sequence) else items_of(value)


def _is_array(value: Any) -> bool:
    kind = type(value)
    sliceable = hasattr(kind, "shape") and hasattr(kind, "__getitem__")
    return isinstance(value, Tensor) or (sliceable and not isinstance(value, Mapping | tuple))


def _dimensions(array: Any) -> int:
    return array.ndim if isinstance(array, Tensor) else len(array.shape)
