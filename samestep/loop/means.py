"""Sums over ranks that gradients can pass through."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samestep._errors import UsageError
from samestep.distributed.collectives import Group
from samestep.loop.interface import Runner
from samestep.state.slots import working_dtype


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, name: str) -> Tensor:
        ctx.group, ctx.label = group, name
        return group.all_reduce(tensor, name=name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return sum_over_ranks(ctx.group, grad, f"{ctx.label} gradient"), None, None


class _SameOnAllRanks(torch.autograd.Function):
    """A sum that all ranks use alike, so that its gradients add up without a collective."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.ranks = group.world_size
        return group.all_reduce(tensor, name="global_mean")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.ranks, None


def sum_over_ranks(group: Group, tensor: Tensor, name: str) -> Tensor:
    """`all_reduce`, through which each rank's tensor gets the gradients of all ranks' losses."""
    total: Tensor = _SumOverRanks.apply(tensor, group, name)
    return total


def global_mean(backend: Runner, total: Tensor, count: Tensor | float) -> Tensor:
    """See `Backend.global_mean`."""
    if not isinstance(total, Tensor):
        raise UsageError(f"total must be a tensor, such as a summed loss, not {total!r}.")
    if isinstance(count, Tensor) and count.numel() > total.numel():
        raise UsageError(f"count has shape {tuple(count.shape)}. Pass its sum, as in mask.sum().")
    total = total.to(working_dtype(total.dtype))
    counts = count if isinstance(count, Tensor) else backend.scalars([count], total.dtype)[0]
    count = counts.detach().to(total.device, total.dtype)
    # A mean over nothing is NaN, and stays so when it is multiplied by its count.
    is_empty_mean = torch.logical_and(count == 0, total.isnan())
    total = torch.where(is_empty_mean, torch.zeros_like(total), total)
    if backend.world_size > 1:
        both = torch.stack(torch.broadcast_tensors(total, count))
        total, count = _SameOnAllRanks.apply(both, backend)
    assert isinstance(count, Tensor)
    return total / torch.where(count == 0, torch.ones_like(count), count).detach()
