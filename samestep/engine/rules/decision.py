"""Decides, on the device, how to scale a step's gradients and whether to take the step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.engine.config import StepConfig, reads_without_sync
from samestep.engine.precision import norm
from samestep.state.slots import LAST_COUNT, working_dtype


class StepDecision(NamedTuple):
    """What the whole step decided before any rule ran."""

    grad_scale: Tensor | None = None  # unscales and clips every gradient
    proceed: Tensor | None = None  # False leaves every tensor as it was

    def advance(self, counter: Tensor) -> None:
        """Add this step to a count of steps, which stops before it would overflow."""
        counts = counter < LAST_COUNT
        counter.add_((counts if self.proceed is None else counts & self.proceed).to(counter.dtype))

    def scaled(self, grad: Tensor) -> Tensor:
        """`grad` as a rule gets it: in working precision, unscaled and clipped."""
        grad = grad.to(working_dtype(grad.dtype))
        return grad if self.grad_scale is None else grad * self.grad_scale

    def to(self, device: torch.device) -> StepDecision:
        return StepDecision(*(None if part is None else part.to(device) for part in self))


def decide(
    total_norm: Callable[[bool], Tensor],
    on_cpu: bool,
    device: torch.device,
    config: StepConfig,
    found_inf: Tensor | None,
    loss_scale: Tensor | None,
    sharded: bool,
) -> StepDecision:
    """Combine a `GradScaler`'s scale and flag, clipping and the check for non-finite gradients.

    `total_norm` measures the gradients, shrunk or not. If `sharded`, it sees this rank's shards.
    """

    def measured(shrunk: bool) -> Any:
        grad_norm = total_norm(shrunk)
        if not sharded:
            return grad_norm
        norms = config.backend.all_gather(grad_norm, name="gradient norm")
        return norms.sum() if shrunk else norm(norms)

    may_skip, max_norm = config.skip_nonfinite or found_inf is not None, config.max_grad_norm
    can_read = reads_without_sync(config.backend) and on_cpu
    grad_norm: Any = None
    proceed = None
    if max_norm is not None or (may_skip and can_read):
        grad_norm = measured(shrunk=False)
    if may_skip:  # a finite norm settles it, but an infinite one may only have overflowed
        settled = grad_norm is not None and can_read and bool(grad_norm.isfinite())
        proceed = torch.isfinite(grad_norm if settled else measured(shrunk=True))
    if proceed is not None and found_inf is not None:
        proceed = proceed & (torch.as_tensor(found_inf).to(device).reshape(()) == 0)
    scale = None if loss_scale is None else loss_scale.to(device).reshape(()).reciprocal()
    if max_norm is not None:
        true_norm: Tensor = grad_norm if scale is None else grad_norm * scale
        clip = (max_norm / (true_norm + 1e-6)).clamp(max=1)  # as in torch's clip_grad_norm_
        scale = clip if scale is None else scale * clip
    return StepDecision(scale, proceed)
