"""Mends of products whose operands differ in precision."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from samestep.utils.trees import map_tensors, tensors_in


def _in_half_precision(name: str, *args: Any, **kwargs: Any) -> Any:
    """Cerebras casts the operands of `matmul`, but not of these, and cannot mix precisions."""
    floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
    if len({tensor.dtype for tensor in floats}) < 2 or floats[0].device.type != "lazy":
        return NotImplemented
    dtype = min((tensor.dtype for tensor in floats), key=lambda dtype: dtype.itemsize)
    args, kw = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))
    return getattr(F if hasattr(F, name) else torch, name)(*args, **kw)


#: By path, so that they are seen inside `F.multi_head_attention_forward` too.
PRODUCTS: dict[str, Callable[..., Any]] = {
    f"{module}:{name}": functools.partial(_in_half_precision, name)
    for module, names in {
        "torch": ("bmm", "baddbmm", "einsum"),
        "torch.nn.functional": ("scaled_dot_product_attention",),
    }.items()
    for name in names
}
