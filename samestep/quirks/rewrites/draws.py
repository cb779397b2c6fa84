"""Rewrites of random draws, as functions of uniform or normal ones. `x` gives only a shape."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.building import Function


def filling(draw: Function) -> Function:
    """The rewrite of an operator that fills its tensor with `draw`."""

    def rewrite(x: Tensor, *args: Any, generator: Any = None) -> Any:
        if generator is not None:
            return NotImplemented
        dtype = torch.promote_types(x.dtype, torch.float32)
        return x.copy_(draw(torch.zeros_like(x, dtype=dtype), *args))

    return rewrite


def exponential(x: Tensor, rate: float = 1) -> Tensor:
    """Never 0, since sampling divides by it."""
    return (-(-torch.rand_like(x)).log1p() / rate).clamp(min=torch.finfo(x.dtype).tiny)


def cauchy(x: Tensor, median: float = 0, scale: float = 1) -> Tensor:
    return median + scale * (math.pi * (torch.rand_like(x) - 0.5)).tan()


def geometric(x: Tensor, p: float) -> Tensor:
    return exponential(x, -math.log1p(-p)).floor() + 1


def log_normal(x: Tensor, mean: float = 1, std: float = 2) -> Tensor:
    return (torch.randn_like(x) * std + mean).exp()


def normal(mean: Any, std: Any = 1, *, generator: Any = None) -> Any:
    """Around a tensor, or with one of deviations. As in torch, its gradients are zero."""
    if generator is not None:
        return NotImplemented
    zeros = (mean + std).sign() * 0
    draw = zeros + (mean + std * torch.randn_like(zeros)).detach()
    return draw.to(zeros.dtype)


def multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Any:
    """Without replacement: the first to arrive, if each takes an exponential time at its rate."""
    if generator is not None or (replacement and count > 1):
        return NotImplemented
    rates = weights.detach().float()
    return (rates / exponential(rates)).topk(count).indices
