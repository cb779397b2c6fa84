"""Keeps the modes that a user's loop is in away from an optimizer's own arithmetic."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from samestep.backends.numerics import exact_products
from samestep.engine import tf32
from samestep.utils.devices import is_accelerator


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns off autograd, the autocast of every device, and the rounding of float32 products."""
    cudnn = is_accelerator(device) and torch.backends.cudnn.is_available()
    no_casts = torch._C._DisableAutocast  # noqa: SLF001
    with torch.no_grad(), no_casts(), tf32.unrounded(cudnn=cudnn), exact_products(device):
        yield


def outside_inference_mode(
    beside: torch.Tensor | None,
) -> contextlib.AbstractContextManager[object]:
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


_ROW = 1024


def norm(tensor: Tensor) -> Tensor:
    """The Euclidean norm. On a CPU, torch's own loses three digits on a large embedding."""
    # It keeps one running sum, so give it short rows, and then the rows' norms.
    plain = () if in_audit() else (Tensor, nn.Parameter)  # to an audit, it looks at no shape
    while type(tensor) in plain and tensor.is_cpu and tensor.numel() > 4 * _ROW:
        flat, spare = tensor.ravel(), tensor.numel() % _ROW
        rows = (flat[spare:] if spare else flat).view(-1, _ROW)
        tensor = torch.linalg.vector_norm(rows, dim=1)
        tensor = torch.cat([tensor, flat[:spare]]) if spare else tensor
    result: Tensor = torch.linalg.vector_norm(tensor)
    return result
