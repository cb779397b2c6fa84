"""Keeps the modes that a user's loop is in away from an optimizer's own arithmetic."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch

from samestep.backends.numerics import exact_products
from samestep.engine import matmuls
from samestep.utils.devices import is_accelerator


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns off autograd, the autocast of every device, and the rounding of float32 products."""
    cudnn = is_accelerator(device) and torch.backends.cudnn.is_available()
    no_casts = torch._C._DisableAutocast  # noqa: SLF001
    with torch.no_grad(), no_casts(), matmuls.unrounded(cudnn=cudnn), exact_products(device):
        yield


def lasting_tensors(beside: torch.Tensor | None) -> contextlib.AbstractContextManager[object]:
    """Leaves inference mode, whose tensors no later step could update, unless `beside` is one."""
    if torch.is_inference_mode_enabled() and not (beside is not None and beside.is_inference()):
        return torch.inference_mode(False)
    return contextlib.nullcontext()


def in_audit() -> bool:
    """Whether the caller is a rule whose operations are being recorded or compared."""
    modes = torch.overrides._get_current_function_mode_stack()  # noqa: SLF001
    return any(hasattr(mode, "records_rule") for mode in modes)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many lasting objects, where collecting would outgrow the work."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()
