"""Mends of looking entries up, and of assigning to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def fill_by_mask(input: Tensor, index: Any, value: Any) -> Any:
    """`x[mask] = 0`, without first listing the places."""
    is_mask = isinstance(index, Tensor) and index.dtype is torch.bool
    if not (is_mask and isinstance(value, int | float)):
        return NotImplemented
    if index.shape != input.shape[: index.ndim] or index.device != input.device:
        return NotImplemented
    input.masked_fill_(index.reshape(index.shape + (1,) * (input.ndim - index.ndim)), value)
    return None


def put(input: Tensor, index: Any, value: Any) -> Any:
    """`x[rows, columns] = value`, with a tensor of integers for each leading dimension."""
    parts = index if isinstance(index, tuple) else (index,)
    if not 0 < len(parts) <= input.ndim or not all(map(_are_places, parts)):
        return NotImplemented
    places, rest = _flattened(parts, input.shape), input.shape[len(parts) :]
    value = value if isinstance(value, Tensor) else input.new_full((), value)
    rows = value.to(input.dtype).expand(places.shape + rest).reshape(-1, *rest)
    places = places.long().reshape(-1, *[1] * len(rest)).expand_as(rows)
    input.copy_(input.reshape(-1, *rest).scatter(0, places, rows).view_as(input))
    return None


def _are_places(index: Any) -> bool:
    return (
        isinstance(index, Tensor) and index.ndim > 0 and index.dtype in (torch.int32, torch.int64)
    )


def _lists_places(index: Any) -> bool:
    return isinstance(index, list) and {type(place) for place in index} == {int}


def index_select(input: Tensor, dim: int, index: Tensor) -> Any:
    """The wafer has the gradient of a look-up only along the first dimension."""
    if not input.requires_grad or input.ndim < 2 or dim % input.ndim == 0:
        return NotImplemented
    return input.transpose(0, dim).index_select(0, index).transpose(0, dim)


def flip(input: Tensor, *listed: Any, dims: Any = None) -> Any:
    if not input.requires_grad or input.ndim < 2:
        return NotImplemented
    dims = listed if dims is None else dims
    for dim in dims[0] if dims and isinstance(dims[0], Sequence) else dims:
        backwards = torch.arange(input.shape[dim] - 1, -1, -1, device=input.device)
        input = input.index_select(dim, backwards)
    return input


def look_up(input: Tensor, index: Any) -> Any:
    """`x[:, rows, columns]`, with tensors of integers side by side among slices."""
    parts = index if isinstance(index, tuple) else ()
    at = [n for n, part in enumerate(parts) if not (isinstance(part, slice) or part is ...)]
    if at in ([], [0]) or at[-1] - at[0] >= len(at):
        return NotImplemented
    before, places, after = parts[: at[0]], parts[at[0] : at[-1] + 1], parts[at[-1] + 1 :]
    if not all(_are_places(part) or _lists_places(part) for part in places):
        return NotImplemented
    places = tuple(torch.tensor(p, device=input.device) if _lists_places(p) else p for p in places)
    first = input.ndim - len(parts) + at[0] if any(part is ... for part in before) else at[0]
    sliced = input[(*before, *[slice(None)] * len(at), *after)]
    rows = sliced.flatten(first, first + len(at) - 1).movedim(first, 0)
    flat = places[0] if len(at) == 1 else _flattened(places, sliced.shape[first:])
    return rows[flat].movedim(tuple(range(flat.ndim)), tuple(range(first, first + flat.ndim)))


def _flattened(parts: Sequence[Tensor], sizes: Sequence[int]) -> Any:
    """One index for several dimensions, once they are flattened. Out of range, it stays so."""
    places: Any = 0
    for size, part in zip(sizes, parts, strict=False):
        is_outside = (part < -size).long() + (part >= size).long()
        places = places * size + part % size + is_outside * math.prod(sizes)
    return places
