"""Batch normalization by the statistics of all ranks."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from samestep._errors import UsageError
from samestep.distributed import store_barrier
from samestep.distributed.collectives import Group, makers
from samestep.loop.means import sum_over_ranks
from samestep.state.slots import working_dtype


def synchronize(group: Group, model: nn.Module) -> None:
    """Have `model`'s batch norms share their statistics. They keep their classes and state."""
    for name, module in model.named_modules() if group.world_size > 1 else ():
        if "BatchNorm" in getattr(module, "original_name", ""):
            raise UsageError(
                f"{name or 'The model'} is scripted, so its statistics cannot be synchronized. "
                "Prepare the model without torch.jit."
            )
        if isinstance(module, _BatchNorm) and not isinstance(module.forward, _Synchronized):
            vars(module)["forward"] = _Synchronized(group, module.forward)


class _Synchronized:
    """Wraps a layer's own `forward`, which in a subclass may do more than normalize."""

    def __init__(self, group: Group, forward: Callable[..., Any]) -> None:
        self._group: Group | None = group
        self._forward = forward

    def __getstate__(self) -> dict[str, Any]:
        return {"_forward": self._forward}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._group, self._forward = None, state["_forward"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._group is None:  # a copy joins the ranks that it finds itself among, if any
            boards = store_barrier.barriers.items()
            here = (group for group, board in boards if board.knows_this_thread())
            made = (group for group, thread in makers.items() if thread == threading.get_ident())
            self._group = next((g for g in (*here, *made) if isinstance(g, Group)), None)
        with contextlib.nullcontext() if self._group is None else GlobalBatchNorm(self._group):
            return self._forward(*args, **kwargs)


class GlobalBatchNorm(TorchFunctionMode):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return self.batch_norm(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
        group, x = self._group, input.to(working_dtype(input.dtype))
        dims, channels = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
        own_count = x.new_full([1], x.numel() // x.shape[1])
        sums = sum_over_ranks(group, torch.cat([x.sum(dims), own_count]), "batch norm mean")
        any_rows, count = sums[-1].detach() > 0, sums[-1].detach().clamp(min=1)
        mean = sums[:-1] / count
        centered = x - mean.view(channels)  # a sum of squares would lose a small variance
        squares = sum_over_ranks(group, (centered * centered).sum(dims), "batch norm variance")
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                unbiased = squares / (count - 1).clamp(min=1)
                for running, new in ((running_mean, mean), (running_var, unbiased)):
                    blend = (1 - momentum) * running + momentum * new
                    running.copy_(torch.where(any_rows, blend, running))
        scale = (squares / count + eps).rsqrt()
        result = centered * (scale if weight is None else scale * weight).view(channels)
        return (result if bias is None else result + bias.view(channels)).to(input.dtype)
