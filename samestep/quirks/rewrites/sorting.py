"""Rewrites of operators that rank, search or scan elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.building import positions, widened
from samestep.quirks.rewrites.elementwise import logaddexp

aten = torch.ops.aten


def sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """A stable sort from two others. The second orders each run of equal values by index."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    size = x.shape[dim]
    values, order = aten.sort.default(x, dim, descending)
    if not stable or size < 2:
        return values, order
    if size**2 >= 2**31:  # a wafer's integers have 32 bits
        return NotImplemented
    before, after = values.narrow(dim, 0, size - 1), values.narrow(dim, 1, size - 1)
    changes = (before != after).logical_and((before.isnan() & after.isnan()).logical_not()).long()
    runs = torch.cat([torch.zeros_like(order.narrow(dim, 0, 1)), changes.cumsum(dim)], dim)
    order = order.gather(dim, aten.sort.default(runs * size + order, dim)[1])
    return x.gather(dim, order), order


def sort_as_numbers(
    x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> Any:
    """XLA sorts by bits, which puts -0 before 0, and a NaN at either end."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    if not x.is_floating_point():
        return NotImplemented
    keys = x.detach().masked_fill(x == 0, 0).masked_fill(x.isnan(), math.nan)
    order = keys.sort(stable=True, dim=dim, descending=descending).indices
    return x.gather(dim, order), order


def unstable(sort: Callable[..., Any], x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return sort(x, stable=False, dim=dim, descending=descending)


def argsort(x: Tensor, **options: Any) -> Any:
    result = sort(x.detach(), **options)
    return result if result is NotImplemented else result[1]


def _picked(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = x.gather(dim, index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


def _order(x: Tensor, dim: int) -> Tensor:
    return x.detach().sort(stable=True, dim=dim).indices


def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not 0 < k <= x.shape[dim]:
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}")
    return _picked(x, dim, _order(x, dim).narrow(dim, k - 1, 1), keepdim)


def median(skips_nan: bool, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The lower one. Without `skips_nan`, it is the first NaN if there is any."""
    count = x.isnan().logical_not().long().sum(dim, keepdim=True)
    rank = (count - 1).clamp(min=0) // 2
    rank = rank if skips_nan else torch.where(count < x.shape[dim], count, rank)
    return _picked(x, dim, _order(x, dim).gather(dim, rank), keepdim)


def median_of_all(skips_nan: bool, x: Tensor) -> Any:
    """Whose gradient is shared by all elements that equal it."""
    x = x.flatten()
    found = median(skips_nan, x.detach(), 0)[0]
    others = (x != found).logical_and((x.isnan() & found.isnan()).logical_not())
    return x.masked_fill(others, -math.inf).amax() if x.requires_grad else found


def extreme_with_index(op: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """`max` or `min` along a dimension, at the position that `argmax` or `argmin` gives."""
    if not x.is_floating_point():
        return op(x, dim, keepdim)
    position = torch.argmax if op is aten.max.dim else torch.argmin
    return _picked(x, dim, position(x.detach(), dim, True), keepdim)


def _scan(combine: Callable[..., Any], dim: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Combines each prefix, in rounds that each double the reach."""
    size, reach = tensors[0].shape[dim], 1
    while reach < size:
        earlier = (tensor.narrow(dim, 0, size - reach) for tensor in tensors)
        later = (tensor.narrow(dim, reach, size - reach) for tensor in tensors)
        pairs = zip(tensors, combine(*earlier, *later), strict=True)
        tensors = tuple(torch.cat([old.narrow(dim, 0, reach), new], dim) for old, new in pairs)
        reach *= 2
    return tensors


def running_extreme(compare: Any, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`cummax` or `cummin`. The later element wins a tie, and NaN wins always."""

    def better(a: Tensor, a_index: Tensor, b: Tensor, b_index: Tensor) -> tuple[Tensor, Tensor]:
        wins = compare(b, a) | b.isnan()
        return torch.where(wins, b, a), torch.where(wins, b_index, a_index)

    numbers = x.int() if x.dtype is torch.bool else x
    index = _scan(better, dim, numbers.detach(), positions(x, dim))[1]
    return numbers.gather(dim, index).to(x.dtype), index.clone()


def logcumsumexp(x: Tensor, dim: int) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    return _scan(lambda a, b: [logaddexp(a, b)], dim, widened(x))[0].to(x.dtype).clone()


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


def isin(x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    if not members.numel():
        return torch.full_like(x, invert, dtype=torch.bool)
    members = members.detach().flatten()
    members = members[_order(members, 0)]
    edges = members.masked_fill(members.isnan(), math.inf) if x.is_floating_point() else members
    nearest = members[searchsorted(edges, x.flatten()).clamp(max=len(members) - 1)]
    return (nearest != x.flatten() if invert else nearest == x.flatten()).reshape(x.shape)


def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Any:
    if not (x.ndim and x.numel() and size):
        return NotImplemented
    counts = (x != 0).flatten().long().cumsum(0)
    flat = searchsorted(counts, torch.arange(1, size + 1, device=x.device))
    columns = [flat // math.prod(x.shape[dim + 1 :]) % x.shape[dim] for dim in range(x.ndim)]
    return torch.stack([column.masked_fill(flat == x.numel(), fill_value) for column in columns], 1)


def triangle_indices(
    upper: bool, rows: int, columns: int, offset: int = 0, *, device: Any = None, **options: Any
) -> Any:
    lengths = (columns - row - offset if upper else row + offset + 1 for row in range(rows))
    if not (count := sum(min(max(length, 0), columns) for length in lengths)):
        return torch.zeros(2, 0, dtype=options.get("dtype") or torch.int64, device=device)
    ones = torch.ones(rows, columns, device=device)
    indices = nonzero_static(ones.triu(offset) if upper else ones.tril(offset), size=count)
    return indices.t().to(options.get("dtype") or torch.int64).clone()
