"""Mends of indexing, and of indexed assignment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def fill_by_mask(input: Tensor, index: Any, value: Any) -> Any:
    """`x[mask] = 0`, without first listing the indices."""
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
    if not 0 < len(parts) <= input.ndim or not all(map(_is_int_tensor, parts)):
        return NotImplemented
    indices, rest = _flattened(parts, input.shape), input.shape[len(parts) :]
    value = value if isinstance(value, Tensor) else input.new_full((), value)
    rows = value.to(input.dtype).expand(indices.shape + rest).reshape(-1, *rest)
    indices = indices.long().reshape(-1, *[1] * len(rest)).expand_as(rows)
    input.copy_(input.reshape(-1, *rest).scatter(0, indices, rows).view_as(input))
    return None


def _is_int_tensor(index: Any) -> bool:
    is_array = isinstance(index, Tensor) and index.ndim > 0
    return is_array and index.dtype in (torch.int32, torch.int64)


def _is_int_list(index: Any) -> bool:
    return isinstance(index, list) and {type(value) for value in index} == {int}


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
    before, indices, after = parts[: at[0]], parts[at[0] : at[-1] + 1], parts[at[-1] + 1 :]
    if not all(_is_int_tensor(part) or _is_int_list(part) for part in indices):
        return NotImplemented
    indices = tuple(torch.tensor(i, device=input.device) if _is_int_list(i) else i for i in indices)
    first = input.ndim - len(parts) + at[0] if any(part is ... for part in before) else at[0]
    sliced = input[(*before, *[slice(None)] * len(at), *after)]
    rows = sliced.flatten(first, first + len(at) - 1).movedim(first, 0)
    flat = indices[0] if len(at) == 1 else _flattened(indices, sliced.shape[first:])
    return rows[flat].movedim(tuple(range(flat.ndim)), tuple(range(first, first + flat.ndim)))


def _flattened(parts: Sequence[Tensor], sizes: Sequence[int]) -> Any:
    """One index for several dimensions, once they are flattened. An invalid index stays invalid."""
    indices: Any = 0
    for size, part in zip(sizes, parts, strict=False):
        is_outside = (part < -size).long() + (part >= size).long()
        indices = indices * size + part % size + is_outside * math.prod(sizes)
    return indices
