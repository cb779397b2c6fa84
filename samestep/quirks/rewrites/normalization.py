"""Rewrites of batch, group, instance and weight norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.building import widened

aten = torch.ops.aten


@torch.no_grad()
def update_stats(
    mean: Tensor, variance: Tensor, x: Tensor, dims: list[int], momentum: float
) -> None:
    x = widened(x)
    for running, batch_stat in ((mean, x.mean(dims)), (variance, x.var(dims))):
        batch_stat = batch_stat.reshape(-1, x.shape[1]).mean(0)
        running.copy_(running * (1 - momentum) + batch_stat * momentum)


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


def layer_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, *args: Any) -> Any:
    """In half precision with weights in float32, whose dtype XLA would give the result."""
    if weight is None or weight.dtype is x.dtype:
        return NotImplemented
    return aten.layer_norm(x.to(weight.dtype), shape, weight, *args).to(x.dtype)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    others = [d for d in range(v.ndim) if d != dim]
    if dim < 0 or not others:
        return NotImplemented
    return (v * (g / widened(v).square().sum(others, keepdim=True).sqrt())).to(v.dtype)
