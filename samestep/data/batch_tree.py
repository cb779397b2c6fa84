"""A batch as a tree of arrays, lists and records, which can be cut, moved and rebuilt."""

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
_OBJECT_DEPTH = 5  # limited, since an object's references may reach the whole program


@dataclass(eq=False)
class BatchNode:
    """One value in a batch.

    Attributes:
        path: how Python would reach it, such as `batch[1]['boxes']`.
        kind: an "array" has rows. A "record" has fields. A "list" has items, which may be
            examples or fields. What is "whole" cannot be divided.
        plain: it is a list, a tuple or a mapping, and so are all its ancestors.
        items: its children by key. Scalars are left out.
        attributes: its children by attribute name.
    """

    value: Any
    path: str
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
        """Its value, with each child replaced by `function(child)`.

        Plain containers are always new, since loops edit them. An object is new if it changes.
        """
        value = self.value
        items = {key: function(child) for key, child in self.items.items()}
        if self.plain or any(items[key] is not child.value for key, child in self.items.items()):
            value = with_items(value, (_items(value) or {}) | items)
        if type(value) is not type(self.value):  # a mapping that could not be copied
            return value
        for name, child in self.attributes.items():
            if (new := function(child)) is not child.value:
                value = copy.copy(value) if value is self.value else value
                object.__setattr__(value, name, new)  # a dataclass may be frozen
        return value


def as_tree(value: Any, path: str = "batch", owners: tuple[int, ...] = ()) -> BatchNode:
    """`value` as a tree. `owners` are the ids of its ancestors, from the first object down."""
    too_far = id(value) in owners or len(owners) > _OBJECT_DEPTH
    if too_far or isinstance(value, _SCALARS + _NEVER_DATA) or callable(value):
        return BatchNode(value, path)
    if isinstance(value, PackedSequence):
        return BatchNode(value, path, "array", int(value.batch_sizes[0]))
    if _is_array(value):
        if not _dimensions(value):
            return BatchNode(value, path)
        length = value.size(0) if isinstance(value, Tensor) else value.shape[0]
        return BatchNode(value, path, "array", length)
    items = _items(value)
    is_list = items is not None and not isinstance(value, Mapping) and not hasattr(value, "_make")
    plain = isinstance(value, list | tuple | Mapping)
    node = BatchNode(value, path, "list" if is_list else "record", len(items or ()))
    node.plain = plain and not owners
    inside = (*owners, id(value))
    names = getattr(value, "_fields", None) if isinstance(value, tuple) else None
    for key, item in (items or {}).items():
        if not isinstance(item, _SCALARS):
            step = f".{names[key]}" if names else f"[{key!r}]"
            node.items[key] = as_tree(item, path + step, owners if node.plain else inside)
    if items is None or isinstance(value, dict | UserDict):
        for name, member in attributes_of(value).items():
            if name not in (items or ()) and not (name == "data" and isinstance(value, UserDict)):
                node.attributes[name] = as_tree(member, f"{path}.{name}", inside)
    return node


def tensor_nodes(batch: Any) -> list[BatchNode]:
    """The tensors in `batch` that have rows and a shape, so neither 0-dim nor nested ones."""
    arrays = as_tree(batch).arrays()
    return [node for node in arrays if isinstance(node.value, Tensor) and not node.value.is_nested]


def form_of(value: Any) -> object:
    """The rough type that all the examples in a list would share. Any of them may be None."""
    if isinstance(value, _SCALARS):
        return None if value is None else "text" if isinstance(value, str | bytes) else "number"
    if _is_array(value):
        return _dimensions(value), isinstance(value, Tensor) and value.dtype
    return "list" if isinstance(value, list | tuple) else type(value)


def rows_of(node: BatchNode, rows: slice | list[int]) -> Any:
    """Some rows of an array, or some items of a list."""
    value = node.value
    if node.kind != "array":
        items = list(value)
        picked = items[rows] if isinstance(rows, slice) else [items[row] for row in rows]
        return with_items(value, dict(enumerate(picked)))
    if isinstance(value, PackedSequence):
        padded, lengths = pad_packed_sequence(value, batch_first=True)
        return pack_padded_sequence(padded[rows], lengths[rows], True, value.sorted_indices is None)
    if isinstance(value, Tensor) and value.is_nested:
        tensors, indices = value.unbind(), np.arange(node.length)[rows]
        return torch.nested.as_nested_tensor([tensors[row] for row in indices], layout=value.layout)
    if isinstance(value, Tensor) and value.is_sparse:
        return value.index_select(0, torch.arange(node.length)[rows])
    return value[rows]


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` with all its tensors on `device`, even those inside objects."""

    def moved(node: BatchNode) -> Any:
        if issubclass(type(node.value), Tensor | PackedSequence):
            return node.value.to(device, non_blocking=node.value.is_pinned())
        return node.rebuilt(moved) if node.kind in ("record", "list") else node.value

    if device.type == "cpu":  # spares the search of objects
        return map_tensors(lambda tensor: tensor.to(device), batch)
    return moved(as_tree(batch))


def _items(value: Any) -> dict[Any, Any] | None:
    return dict(enumerate(value)) if isinstance(value, Sequence) else items_of(value)


def _is_array(value: Any) -> bool:
    cls = type(value)
    sliceable = hasattr(cls, "shape") and hasattr(cls, "__getitem__")
    return isinstance(value, Tensor) or (sliceable and not isinstance(value, Mapping | tuple))


def _dimensions(array: Any) -> int:
    return array.ndim if isinstance(array, Tensor) else len(array.shape)
