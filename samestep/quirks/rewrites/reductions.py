"""Rewrites of reductions, norms and distances."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.building import widened
from samestep.utils.trees import map_tensors

aten = torch.ops.aten


def of_a_scalar(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch lets a 0-dim tensor have dimension 0 or -1, as if it were a vector of one element."""
    if x.ndim:
        return NotImplemented
    args = map_tensors(torch.atleast_1d, args)
    result = op(x.reshape(1), *args, **kwargs)
    return map_tensors(lambda t: t.reshape(()) if t.numel() == 1 else t, result)


def cast_first(op: Any, x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    """A reduction with `dtype=`, or of a 0-dim tensor. XLA would cast only the result."""
    if dtype not in (None, x.dtype):
        x = x.to(dtype)
        return op(x, *args) if x.ndim or not args else of_a_scalar(op, x, *args)
    return of_a_scalar(op, x, *args) if args else NotImplemented


def nansum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return x.masked_fill(x.isnan(), 0).sum(dim, keepdim, dtype=dtype)


def with_mean(
    spread: Any, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """`std_mean` or `var_mean`."""
    return spread(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    dims = [] if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


def over_dimensions(
    op: Any, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False
) -> Any:
    """`all` or `any`, along one dimension after another."""
    if dim is not None and not dim:
        return NotImplemented
    for d in sorted((d % max(x.ndim, 1) for d in dim or range(max(x.ndim, 1))), reverse=True):
        x = op.overloadpacket.dim(x, d, keepdim)
    return x


def cumsum(op: Any, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    if x.dtype is torch.bool:
        return op(x.int(), dim, dtype=dtype or torch.int64)
    return of_a_scalar(op, x, dim, dtype=dtype)


def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """By doubling. The graph of torch's own gradient grows with the square of the length."""
    if not (x.requires_grad and x.ndim):
        return NotImplemented
    x, size, reach = x.to(dtype or x.dtype, copy=True), x.shape[dim], 1
    while reach < size:
        products = x.narrow(dim, reach, size - reach) * x.narrow(dim, 0, size - reach)
        x, reach = torch.cat([x.narrow(dim, 0, reach), products], dim), 2 * reach
    return x


def count_nonzero(x: Tensor, dim: Any = None) -> Tensor:
    return (x != 0).long().sum(dim)


def extreme(op: Any, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    """`amax` or `amin`, over one dimension, and with torch's infinities and NaNs."""
    if not x.ndim:
        return x.clone()
    for d in dim or ():
        x.size(d)  # which raises for a dimension that `x` lacks
    dims = [d % x.ndim for d in dim or range(x.ndim)]
    others = [d for d in range(x.ndim) if d not in dims]
    # In one reduction, so that ties share the gradient as they would have.
    rows = x.permute(*others, *dims).flatten(len(others))
    if x.is_floating_point():
        sign = -1 if op is aten.amax.default else 1
        infinite = rows == sign * math.inf
        result = op(rows.masked_fill(infinite, sign * torch.finfo(x.dtype).max), [-1])
        result = result.masked_fill(infinite.all(-1), sign * math.inf)
        result = result.masked_fill(rows.isnan().any(-1), math.nan)
    else:
        result = op(rows, [-1])
    kept = [1 if d in dims else size for d, size in enumerate(x.shape)]
    return result.reshape(kept) if keepdim else result


def position(op: Any, x: Tensor, *args: Any) -> Any:
    """`argmax` or `argmin`, for which the first NaN wins."""
    if not (x.ndim and x.is_floating_point()):
        return of_a_scalar(op, x, *args)
    nans = x.isnan().float()
    has_nan = nans.sum(*args) > 0 if args and args[0] is not None else nans.sum() > 0
    return torch.where(
        has_nan, op(nans if op is aten.argmax.default else -nans, *args), op(x, *args)
    )


def logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    """Also of a row that is all -inf, as a mask leaves it."""
    wide = widened(x)
    shift = wide.detach().amax(dim, keepdim=True)
    shift = shift.masked_fill(shift.isinf(), 0)
    total = (wide - shift).exp().sum(dim, keepdim)
    result = total.log() + shift.reshape(total.shape)
    return result.to(x.dtype) if x.is_floating_point() else result


def vector_norm(
    x: Tensor,
    order: float | None = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    """Every order but the Euclidean one."""
    if order in (2, None) or x.is_complex():
        return NotImplemented if x.ndim else x.abs().to(dtype or x.dtype)
    assert order is not None
    sizes, dims = widened(x).abs(), list(dim or range(x.ndim))
    if math.isinf(order):
        norm = sizes.amax(dims, keepdim) if order > 0 else sizes.amin(dims, keepdim)
    elif order == 0:
        norm = (sizes != 0).to(sizes.dtype).sum(dims, keepdim)
    else:
        zero = sizes == 0  # whose powers have no finite gradient
        powers = (
            sizes.masked_fill(zero, 1).pow(order).masked_fill(zero, 0 if order > 0 else math.inf)
        )
        total = powers.sum(dims, keepdim)
        norm = total.masked_fill(total == 0, 1).pow(1 / order).masked_fill(total == 0, 0)
    return norm.to(dtype or x.dtype)


def renorm(x: Tensor, order: float, dim: int, largest: float) -> Tensor:
    others = [d for d in range(x.ndim) if d != dim % x.ndim]
    norms = torch.linalg.vector_norm(widened(x), order, others, keepdim=True)
    return (x * (largest / (norms + 1e-7)).masked_fill(norms <= largest, 1)).to(x.dtype)


def distances(x: Tensor, y: Tensor, order: float = 2, mode: int | None = None) -> Tensor:
    """`cdist`, without its shortcut through a matrix product."""
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


def pairwise_distances(x: Tensor, order: float = 2) -> Any:
    if len(x) < 2:
        return NotImplemented
    table = distances(x, x, order)
    return torch.cat([table[row, row + 1 :] for row in range(len(x) - 1)])
