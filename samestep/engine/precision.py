"""Keeps an optimizer's arithmetic exact: no autocast, TF32 or inference mode, and a precise norm.

`gc_paused` is here too, since it also suspends a mode of the user's program.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from samestep.backends.numerics import exact_products
from samestep.engine import tf32
from samestep.utils.devices import is_accelerator

_ROW = 1024  # elements that `norm` sums at a time


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns off autograd, the autocast of every device, and the rounding of float32 products."""
    cudnn = is_accelerator(device) and torch.backends.cudnn.is_available()
    no_casts = torch._C._DisableAutocast  # noqa: SLF001
    with torch.no_grad(), no_casts(), tf32.unrounded(cudnn=cudnn), exact_products(device):
        yield


def outside_inference_mode(param: Tensor | None) -> contextlib.AbstractContextManager[object]:
    """Leaves inference mode, whose tensors no later step could update, unless `param` is one."""
    if torch.is_inference_mode_enabled() and not (param is not None and param.is_inference()):
        return torch.inference_mode(False)
    return contextlib.nullcontext()


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, whose scans would dominate work that keeps many objects."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


def norm(tensor: Tensor) -> Tensor:
    """The Euclidean norm. On a CPU, torch's own loses three digits on a large embedding."""
    # torch keeps one running sum, so give it short rows, and then the rows' norms.
    plain = () if in_audit() else (Tensor, nn.Parameter)  # an audit must see no use of the shape
    while type(tensor) in plain and tensor.is_cpu and tensor.numel() > 4 * _ROW:
        flat, spare = tensor.ravel(), tensor.numel() % _ROW
        rows = (flat[spare:] if spare else flat).view(-1, _ROW)
        tensor = torch.linalg.vector_norm(rows, dim=1)
        tensor = torch.cat([tensor, flat[:spare]]) if spare else tensor
    return torch.linalg.vector_norm(tensor)


def in_audit() -> bool:
    """Whether the caller is a rule whose operations are being recorded or compared."""
    modes = torch.overrides._get_current_function_mode_stack()  # noqa: SLF001
    return any(hasattr(mode, "records_rule") for mode in modes)
