"""Rewrites of losses. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.building import widened

aten = torch.ops.aten


def _reduced(loss: Tensor, reduction: int, like: Tensor) -> Tensor:
    return (loss if reduction == 0 else loss.mean() if reduction == 1 else loss.sum()).to(
        like.dtype
    )


def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    """Of one example without a batch."""
    if x.ndim != 1:
        return NotImplemented
    loss, total = aten.nll_loss_forward(x[None], target.reshape(1), weight, reduction, ignore_index)
    return loss.reshape(()), total


def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    """In float32, with torch's floor of -100 under each logarithm."""

    def log(p: Tensor) -> Tensor:
        return p.masked_fill(p == 0, 1).log().clamp(min=-100).masked_fill(p == 0, -100)

    loss = (widened(target) - 1) * log(1 - widened(x)) - widened(target) * log(widened(x))
    loss = loss if weight is None else loss * weight
    return _reduced(loss, reduction, x)


def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return _reduced((-widened(x) * target).exp().log1p(), reduction, x)


def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    power: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    scores, labels = torch.atleast_2d(widened(x)), target.reshape(-1, 1)
    excess = (margin - scores.gather(1, labels) + scores).relu().pow(power)
    loss = excess.masked_fill(labels == torch.arange(scores.shape[1], device=x.device), 0).mean(1)
    loss = loss if weight is None else loss * weight.index_select(0, labels.flatten())
    return _reduced(loss.reshape(target.shape), reduction, x)
