"""Rewrites of reductions, normalizations and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.utils.trees import map_tensors

aten = torch.ops.aten


def widened(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def of_a_scalar(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch lets a 0-dim tensor have dimension 0 or -1, as if it were a vector of one element."""
    if x.ndim:
        return NotImplemented
    args = map_tensors(torch.atleast_1d, args)
    result = op(x.reshape(1), *args, **kwargs)
    return map_tensors(lambda t: t.reshape(()) if t.numel() == 1 else t, result)


def cumsum(op: Any, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    if x.dtype is torch.bool:
        return op(x.int(), dim, dtype=dtype or torch.int64)
    return of_a_scalar(op, x, dim, dtype=dtype)


def count_nonzero(x: Tensor, dim: Any = None) -> Tensor:
    return (x != 0).long().sum(dim)


def extreme(op: Any, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    """`amax` or `amin`, over one dimension, and with torch's infinities and NaNs."""
    if not x.ndim:
        return x.clone()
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


def distances(x: Tensor, y: Tensor, order: float, mode: int | None = None) -> Tensor:
    """`cdist`, without its shortcut through a matrix product."""
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


def pairwise_distances(x: Tensor, order: float = 2) -> Any:
    if len(x) < 2:
        return NotImplemented
    table = distances(x, x, order)
    return torch.cat([table[row, row + 1 :] for row in range(len(x) - 1)])


@torch.no_grad()
def update_stats(
    mean: Tensor, variance: Tensor, x: Tensor, dims: list[int], momentum: float
) -> None:
    x = widened(x)
    for running, batch_stat in ((mean, x.mean(dims)), (variance, x.var(dims))):
        batch_stat = batch_stat.reshape(-1, x.shape[1]).mean(0)
        running.copy_(running * (1 - momentum) + batch_stat * momentum)


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Keeps the unbiased running variance, and has a gradient in eval mode."""
    if mean is None or variance is None:
        return NotImplemented
    if training:
        result = aten.native_batch_norm(x, weight, bias, None, None, True, momentum, eps)
        update_stats(mean, variance, x, [0, *range(2, x.ndim)], momentum)
        return result
    if not (
        torch.is_grad_enabled()
        and any(t is not None and t.requires_grad for t in (x, weight, bias))
    ):
        return NotImplemented
    return normalized(x, weight, bias, mean, variance, eps), mean.new_empty(0), mean.new_empty(0)


def normalized(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
) -> Tensor:
    """Batch norm by the given statistics."""
    shape = (-1, *[1] * (x.ndim - 2))
    output = (widened(x) - mean.reshape(shape)) * (widened(variance).reshape(shape) + eps).rsqrt()
    return scaled_by_channel(output, weight, bias).to(x.dtype)


def scaled_by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (x.ndim - 2))
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """In half precision, with the bias added in float32, so that its gradient is summed in that."""
    if bias is None or not bias.requires_grad or x.dtype not in (torch.bfloat16, torch.float16):
        return NotImplemented
    output = aten.convolution(x, weight, None, *options)
    return scaled_by_channel(widened(output), None, widened(bias)).to(output.dtype)


def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    """Of one example without a batch."""
    if x.ndim != 1:
        return NotImplemented
    loss, total = aten.nll_loss_forward(x[None], target.reshape(1), weight, reduction, ignore_index)
    return loss.reshape(()), total
