"""Rewrites of operators that look elements up, or move them about."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def has_mask(indices: Indices) -> bool:
    return any(index is not None and index.dtype is torch.bool for index in indices)


def as_rows(x: Tensor, indices: Indices) -> tuple[Tensor, Tensor, list[int], int]:
    """Advanced indexing as one look-up along the first dimension.

    Gives those rows, the index into them, the indexed dimensions, and where torch puts the index's.
    """
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    flat: Any = 0
    for dim in dims:
        index: Any = indices[dim]
        flat = flat * x.shape[dim] + index.long() + (index < 0).long() * x.shape[dim]
    rows = x.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
    return rows, flat, dims, dims[0] if dims[-1] - dims[0] < len(dims) else 0


def look_up(x: Tensor, indices: Indices) -> Any:
    """`x[:, rows, columns]`, with tensors of integers."""
    if has_mask(indices) or all(index is None for index in indices[1:]):
        return NotImplemented
    rows, flat, _, first = as_rows(x, indices)
    return rows[flat].movedim(list(range(flat.ndim)), list(range(first, first + flat.ndim)))


def index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    """The wafer has the gradient of a look-up only along the first dimension."""
    if not x.ndim:
        return x.clone()
    if dim % x.ndim == 0 or not x.requires_grad:
        return NotImplemented
    return x.transpose(0, dim).index_select(0, index).transpose(0, dim)


def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    """From a 0-dim tensor, or by one."""
    if x.ndim and index.ndim:
        return NotImplemented
    return torch.atleast_1d(x).gather(0, torch.atleast_1d(index)).reshape(index.shape)


def take(x: Tensor, index: Tensor) -> Tensor:
    flat = index.flatten()
    return x.flatten().index_select(0, flat + (flat < 0).long() * x.numel()).reshape(index.shape)


def clamped_slice(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    """A bound before the first element, as in `keys[:, -4095:]` of a shorter text."""
    if not x.ndim or min(start or 0, end or 0) >= -x.shape[dim]:
        return NotImplemented
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return aten.slice(x, dim, start, max(start, end), step)


def _window_indices(length: int, size: int, step: int, device: torch.device) -> Tensor:
    starts = torch.arange(0, length - size + 1, step, device=device)
    index: Tensor = aten.unsqueeze_copy(starts, 1) + torch.arange(size, device=device)
    return index


def unfold_copy(x: Tensor, dim: int, size: int, step: int) -> Any:
    """What a device makes of the view `unfold`. It runs where there are no views."""
    if not x.ndim:
        return aten.slice_copy(aten.view_copy(x, [1]), 0, 0, size)
    dim %= x.ndim
    index = _window_indices(x.shape[dim], size, step, x.device)
    windows = x.index_select(dim, aten.view_copy(index, [index.numel()]))
    windows = aten.view_copy(windows, [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]])
    return aten.permute_copy(windows, [*range(dim + 1), *range(dim + 2, x.ndim + 1), dim + 1])


def unfold_backward(grad: Tensor, sizes: list[int], dim: int, size: int, step: int) -> Tensor:
    if not sizes:
        return grad.sum()
    dim %= len(sizes)
    index = _window_indices(sizes[dim], size, step, grad.device).flatten()
    return grad.new_zeros(sizes).index_add(
        dim, index, grad.movedim(-1, dim + 1).flatten(dim, dim + 1)
    )


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not dims and len(shifts) == 1:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape) if x.numel() else x.clone()
    if len(shifts) != len(dims) or not x.numel():
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        moved = shift % size
        parts = x.narrow(dim, size - moved, moved), x.narrow(dim, 0, size - moved)
        x = torch.cat(parts, dim) if moved else x.clone()
    return x


def repeat(x: Tensor, times: Sequence[int]) -> Any:
    """With more dimensions than `x` has."""
    extra = len(times) - x.ndim
    return x.reshape(*[1] * extra, *x.shape).repeat(times) if extra > 0 else NotImplemented


def diagonal(op: Any, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """Of the last two dimensions, in their order. It is still a view."""
    if (dim1 % max(x.ndim, 1), dim2 % max(x.ndim, 1)) == (x.ndim - 2, x.ndim - 1):
        return NotImplemented
    return op(x.movedim((dim1, dim2), (-2, -1)), offset, -2, -1)


def diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = (torch.arange(size, device=x.device) for size in matrices.shape[-2:])
    if not source.numel():
        return x.clone()
    along = (rows + min(offset, 0)).clamp(0, source.shape[-1] - 1)
    by_row = source.index_select(source.ndim - 1, along).unsqueeze(-1)
    on_diagonal = (columns == rows.unsqueeze(1) + offset).expand(matrices.shape)
    result = torch.where(on_diagonal, by_row.to(x.dtype).expand(matrices.shape), matrices)
    return result.movedim((-2, -1), (dim1, dim2))


def diagonal_backward(grad: Tensor, sizes: list[int], offset: int, dim1: int, dim2: int) -> Tensor:
    return diagonal_scatter(grad.new_zeros(sizes), grad, offset, dim1, dim2)


def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side = x.shape[-1] + abs(offset)
    matrices = diagonal_scatter(x.new_zeros(*x.shape[:-1], side, side), x, offset, -2, -1)
    return matrices.movedim((-2, -1), (dim1, dim2))


def triangle(upper: bool, x: Tensor, diagonal: int = 0) -> Any:
    """`triu` or `tril`, with positions counted in integers."""
    if x.ndim < 2:
        return NotImplemented
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    edge = rows.unsqueeze(1) + diagonal
    dropped = (columns < edge if upper else columns > edge).expand(x.shape)
    return x.logical_and(~dropped) if x.dtype is torch.bool else x.masked_fill(dropped, 0)
