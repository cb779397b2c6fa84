"""Rewrites of batch, group, instance and weight norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.building import widened
from samestep.utils.trees import map_tensors

aten = torch.ops.aten


@torch.no_grad()
def update_stats(
    mean: Tensor, variance: Tensor, x: Tensor, dims: list[int], momentum: float
) -> None:
    x = widened(x)
    for running, batch_stat in ((mean, x.mean(dims)), (variance, x.var(dims))):
        batch_stat = batch_stat.reshape(-1, x.shape[1]).mean(0)
        running.copy_(running * (1 - momentum) + batch_stat * momentum)


def _centred(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """XLA takes a variance as E[x²] - E[x]², which loses it far from zero. Norms ignore shifts."""
    shift = (wide := widened(x)).detach().mean(dims, keepdim=True)
    return wide - shift, shift


def native_batch_norm(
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
    if training:
        dims, wide = [0, *range(2, x.ndim)], map_tensors(widened, (weight, bias))
        centred, shift = _centred(x, dims)
        output, rest, spread = aten.native_batch_norm(
            centred, *wide, None, None, True, momentum, eps
        )
        if mean is not None and variance is not None:
            update_stats(mean, variance, x, dims, momentum)
        dtype = x.dtype if weight is None else weight.dtype
        return output.to(x.dtype), (rest + shift.flatten()).to(dtype), spread.to(dtype)
    if mean is None or variance is None:
        return NotImplemented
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


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    """In eval mode, or without running statistics, a weight or a bias."""
    if mean is None or variance is None:
        dims, wide = [0, *range(2, x.ndim)], widened(x)
        variance = (wide - wide.mean(dims, keepdim=True)).square().mean(dims)
        return normalized(x, weight, bias, wide.mean(dims), variance, eps)
    if not training:
        return normalized(x, weight, bias, mean, variance, eps)
    if weight is not None and bias is not None:
        return NotImplemented
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    return torch.batch_norm(x, weight, bias, mean, variance, True, momentum, eps, cudnn)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Any:
    if x.ndim < 2 or x.shape[1] % groups:
        return NotImplemented
    grouped = widened(x).reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(-1, keepdim=True)
    output = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    return scaled_by_channel(output.reshape(x.shape), weight, bias).to(x.dtype)


def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    if mean is not None and variance is not None:
        if not use_input_stats:
            return normalized(x, weight, bias, mean, variance, eps)
        update_stats(mean, variance, x, list(range(2, x.ndim)), momentum)
    return group_norm(x, x.shape[1], weight, bias, eps) if use_input_stats else NotImplemented


def layer_norm(x: Tensor, shape: list[int], *args: Any) -> Any:
    if not 0 < len(shape) <= x.ndim:
        return NotImplemented
    centred, _ = _centred(x, list(range(-len(shape), 0)))
    if x.dtype is centred.dtype:
        return aten.layer_norm.default(centred, shape, *args)
    return aten.layer_norm.default(centred, shape, *map_tensors(widened, args)).to(x.dtype)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    others = [d for d in range(v.ndim) if d != dim]
    if dim < 0 or not others:
        return NotImplemented
    return (v * (g / widened(v).square().sum(others, keepdim=True).sqrt())).to(v.dtype)
