"""Rewrites of operators that look elements up, or put them in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.reductions import widened

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def clamped_slice(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    """A bound before the first element, as in `keys[:, -4095:]` of a shorter text."""
    if not x.ndim or min(start or 0, end or 0) >= -x.shape[dim]:
        return NotImplemented
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return aten.slice(x, dim, start, max(start, end), step)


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


def triangle(upper: bool, x: Tensor, diagonal: int = 0) -> Any:
    """`triu` or `tril`, with positions counted in integers."""
    if x.ndim < 2:
        return NotImplemented
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    edge = rows.unsqueeze(1) + diagonal
    dropped = (columns < edge if upper else columns > edge).expand(x.shape)
    return x.logical_and(~dropped) if x.dtype is torch.bool else x.masked_fill(dropped, 0)


def has_mask(indices: Indices) -> bool:
    return any(index is not None and index.dtype is torch.bool for index in indices)


def fills_rows(x: Tensor, indices: Indices, values: Tensor) -> bool:
    """Whether `x[indices] = values` gives the same values to each row that one mask chooses."""
    mask: Any = indices[0]
    is_one_mask = len(indices) == 1 and has_mask(indices) and mask.shape == x.shape[: mask.ndim]
    return is_one_mask and values.ndim <= x.ndim - mask.ndim


def put_by_mask(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    if not fills_rows(x, indices, values):
        return NotImplemented
    mask: Any = indices[0]
    mask = mask.to(x.device).reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)).expand(x.shape)
    values = values.to(x.device, x.dtype).expand(x.shape)
    return torch.where(mask, x + values if accumulate else values, x)


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    taken = (mask.flatten().int().cumsum(0) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.flatten().index_select(0, taken).reshape(x.shape), x)


def searchsorted(
    edges: Tensor,
    values: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search, with as many rounds for every value."""
    if not isinstance(values, Tensor):
        values = torch.full((), values, device=edges.device)
    right, count = right or side == "right", edges.shape[-1]
    edges = edges if sorter is None else edges.gather(-1, sorter)
    queries = values.detach().flatten() if edges.ndim == 1 else values.detach()
    passed = torch.zeros_like(queries, dtype=torch.int64)
    for bit in reversed(range(count.bit_length())):
        further = passed + (1 << bit)
        edge = edges.detach().gather(-1, further.clamp(max=count) - 1)
        stops = edge > queries if right else edge >= queries
        passed = torch.where(stops.logical_or(further > count), passed, further)
    return passed.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


def bucketize(values: Tensor | float, edges: Tensor, **options: Any) -> Tensor:
    return searchsorted(edges, values, **options)


def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_index: int | None = None,
) -> Any:
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum."""
    if scale_grad_by_freq or sparse:
        return NotImplemented
    count, indices = len(offsets) - include_last_offset, indices.long()
    positions = torch.arange(len(indices), device=table.device)
    bags = searchsorted(offsets.long(), positions, right=True) - 1
    if padding_index is not None:  # one more bag takes what is left out
        bags = bags.masked_fill(indices == padding_index % len(table), count)
    rows = widened(table.index_select(0, indices))
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    targets, zeros = bags.unsqueeze(1).expand(rows.shape), rows.new_zeros(count + 1, rows.shape[1])
    if mode == 2:
        output = zeros.scatter_reduce(0, targets, rows, "amax", include_self=False)
    else:
        output = zeros.scatter_add(0, targets, rows)
    if mode == 1:
        output = output / zeros.scatter_add(0, targets, torch.ones_like(rows)).clamp(min=1)
    return output[:count].to(table.dtype), bags, bags, bags  # the rest serve torch's own gradient


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """`scatter_reduce` without `x`'s own elements, or of means, from the other forms."""
    if not x.ndim:
        index, source = torch.atleast_1d(index, source)
        return scatter_reduce(x[None], 0, index, source, reduce, include_self=include_self)[0]
    source = source[tuple(map(slice, index.shape))]
    counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(source))
    start = x
    if not include_self:
        info = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
        start = x.masked_fill(
            counts > 0, {"amax": info.min, "amin": info.max, "prod": 1}.get(reduce, 0)
        )
    if reduce not in ("sum", "mean"):
        return start.scatter_reduce(dim, index, source, reduce)
    total = start.scatter_add(dim, index, source)
    rounding = None if x.is_floating_point() else "floor"
    divisor = (counts + include_self).clamp(min=1)
    return total if reduce == "sum" else total.div(divisor, rounding_mode=rounding)


def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    """From a 0-dim tensor, or by one."""
    if x.ndim and index.ndim:
        return NotImplemented
    return torch.atleast_1d(x).gather(0, torch.atleast_1d(index)).reshape(index.shape)
