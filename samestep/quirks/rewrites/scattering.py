"""Rewrites of operators that put elements in place, or gather them into bins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.building import along, widened, with_gradient_of
from samestep.quirks.rewrites.indexing import Indices, as_rows, has_mask
from samestep.quirks.rewrites.sorting import searchsorted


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


def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    """`x[:, rows, columns] = values`."""
    if has_mask(indices):
        return put_by_mask(x, indices, values, accumulate)
    if accumulate and all(index is None for index in indices[1:]):
        return NotImplemented
    rows, flat, dims, first = as_rows(x, indices)
    rest = rows.shape[1:]
    values = values.expand(*rest[:first], *flat.shape, *rest[first:])
    values = values.movedim(list(range(first, first + flat.ndim)), list(range(flat.ndim)))
    values = values.reshape(-1, *rest)
    targets = flat.reshape(-1, *[1] * len(rest)).expand(values.shape)
    rows = rows.scatter_add(0, targets, values) if accumulate else rows.scatter(0, targets, values)
    result = rows.reshape(*(x.shape[dim] for dim in dims), *rest)
    return result.movedim(list(range(len(dims))), dims)


def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    rows, added = (torch.atleast_1d(t).transpose(0, dim) for t in (x, source))
    added = added if alpha == 1 else added * alpha
    return rows.index_put((index.flatten(),), added, True).transpose(0, dim).reshape(x.shape)


def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    source = torch.atleast_1d(source)
    return x.scatter(dim, along(index, dim, x.ndim).expand(source.shape), source)


def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    value = value.reshape(()) if isinstance(value, Tensor) else value
    marks = torch.zeros(x.shape[dim], device=x.device)
    marks = marks.index_put((index.flatten(),), marks.new_ones(index.numel()), True)
    return x.masked_fill(along(marks > 0, dim, x.ndim).expand(x.shape), value)


def with_own_index(op: Any, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    """XLA aborts if `index` is one of an operation's several results, as `sort`'s is."""
    return op(x, dim, index + 0, *args, **kwargs)


def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, *args: Any, **kw: Any) -> Any:
    targets = along(index.long(), dim, x.ndim).expand(source.shape)
    return x.scatter_reduce(dim, targets, source, *args, **kw)


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    taken = (mask.flatten().int().cumsum(0) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.flatten().index_select(0, taken).reshape(x.shape), x)


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """Without `x`'s own elements, or of means, from the other forms."""
    source = source[tuple(map(slice, index.shape))]
    counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(source))
    start = x
    if not include_self:
        top = math.inf if x.is_floating_point() else torch.iinfo(x.dtype).max
        start = x.masked_fill(counts > 0, {"amax": -top - 1, "amin": top, "prod": 1}.get(reduce, 0))
    if reduce not in ("sum", "mean"):
        return start.scatter_reduce(dim, index, source, reduce)
    total = start.scatter_add(dim, index, source)
    rounding = None if x.is_floating_point() else "floor"
    divisor = (counts + include_self).clamp(min=1)
    return total if reduce == "sum" else total.div(divisor, rounding_mode=rounding)


def scatter_by_sorting(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """`scatter_reduce`, for a device that can only add. Each target takes the last of its run."""
    if reduce not in ("amax", "amin"):
        return scatter_reduce(x, dim, index, source, reduce, include_self=include_self)
    source, size = source[tuple(map(slice, index.shape))], index.shape[dim]
    values, order = source.detach().sort(dim, descending=reduce == "amin")
    targets, order = index.gather(dim, order).sort(stable=True, dim=dim)
    following = [targets.narrow(dim, 1, size - 1), torch.full_like(targets.narrow(dim, 0, 1), -1)]
    winners = values.gather(dim, order).masked_fill(targets == torch.cat(following, dim), 0)
    zeros, own = torch.zeros_like(x), x.detach()
    best = zeros.scatter_add(dim, targets, winners)
    best = (
        (torch.maximum if reduce == "amax" else torch.minimum)(best, own) if include_self else best
    )
    idle = zeros.scatter_add(dim, index, torch.ones_like(values)) == 0
    best = torch.where(idle, own, best)
    # All that equal the result share its gradient.
    loses, stays = source != best.gather(dim, index), own == best if include_self else idle
    total = x.masked_fill(~stays, 0).scatter_add(dim, index, source.masked_fill(loses, 0))
    return with_gradient_of(
        best, total / stays.to(x.dtype).scatter_add(dim, index, (~loses).to(x.dtype))
    )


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


def histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    values = widened(x.detach()).flatten()
    if low == high:  # the data's own range
        low, high = values.amin(), values.amax()
        margin = (low == high).to(values.dtype)
        low, high = low - margin, high + margin
    inside = (values >= low) & (values <= high)
    chosen = ((values - low) * bins / (high - low)).masked_fill(~inside, 0).long()
    counts = torch.zeros(bins, dtype=torch.int32, device=x.device)
    return counts.scatter_add(0, chosen.clamp(max=bins - 1), inside.int()).to(x.dtype)


def max_unpool(x: Tensor, indices: Tensor, size: Sequence[int], *unused: Any) -> Tensor:
    values = x.flatten(-len(size))
    zeros = values.new_zeros(*values.shape[:-1], torch.Size(size).numel())
    return zeros.scatter(-1, indices.flatten(-len(size)), values).unflatten(-1, size)
