"""Decides, on the device, how to scale a step's gradients and whether to take the step."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.engine.rules import StepDecision, norm
from samestep.state.slots import is_dtensor, working_dtype


def total_norm(grads: Sequence[Tensor], device: torch.device) -> Tensor:
    """The Euclidean norm of all of `grads`, in at least float32."""
    if not grads:
        return torch.zeros((), device=device)
    norms: list[Any] = [norm(grad.to(working_dtype(grad.dtype))) for grad in grads]
    # A sharded gradient's norm is only this rank's part, until it is asked for whole.
    whole = [part.full_tensor() if is_dtensor(part) else part for part in norms]
    return norm(torch.stack([part.to(device) for part in whole]))


def decide(
    optimizer: Any,
    grads: Sequence[Tensor],
    device: torch.device,
    max_norm: float | None,
    skip: bool,
) -> StepDecision:
    """Combine a `GradScaler`'s verdict, clipping and the check for non-finite gradients."""
    # GradScaler.step sets these two for the length of the call.
    found_inf, loss_scale = vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")
    if found_inf is None and max_norm is None and not skip:
        return StepDecision()

    size = total_norm(grads, device)
    proceed = torch.isfinite(size) if skip or found_inf is not None else None
    if proceed is not None and found_inf is not None:
        proceed = proceed & (torch.as_tensor(found_inf).to(device).reshape(()) == 0)
    scale = None if loss_scale is None else loss_scale.to(device).reshape(()).reciprocal()
    if max_norm is not None:
        true_norm = size if scale is None else size * scale
        clip = (max_norm / (true_norm + 1e-6)).clamp(max=1)  # as in torch's clip_grad_norm_
        scale = clip if scale is None else scale * clip
    return StepDecision(scale, proceed)


def tell_scaler(optimizer: Any, proceed: Tensor) -> None:
    """Give the calling `GradScaler`, if any, the verdict of all ranks, so scales stay equal."""
    if "found_inf" not in vars(optimizer):
        return
    # The scaler hands over a copy of its verdict and no way back, so look for it among the callers.
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(caller, torch.amp.GradScaler):
            record = caller._per_optimizer_states[id(frame.f_locals["optimizer"])]
            record["found_inf_per_device"] = {proceed.device: (~proceed).float()}
            return
        frame = frame.f_back
    warnings.warn(
        "This loss scaler is no torch.amp.GradScaler, so it cannot be told when another rank "
        "overflows. The ranks still skip together, but their scales may drift apart.",
        stacklevel=2,
    )
