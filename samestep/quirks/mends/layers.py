"""Mends of normalizations, activations and products."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.quirks.rewrites.reductions import scaled_by_channel, update_stats, widened
from samestep.utils.trees import map_tensors, tensors_in


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if input.ndim < 2 or input.shape[1] % num_groups:
        return NotImplemented
    groups = input.reshape(len(input), num_groups, -1)
    groups = widened(groups)
    centred = groups - groups.mean(-1, keepdim=True)
    output = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    return scaled_by_channel(output.reshape(input.shape), weight, bias).to(input.dtype)


def instance_norm_by_groups(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return NotImplemented
    if running_mean is not None and running_var is not None:
        update_stats(running_mean, running_var, input, list(range(2, input.ndim)), momentum)
    return group_norm(input, input.shape[1], weight, bias, eps)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    others = [d for d in range(v.ndim) if d != dim]
    if dim < 0 or not others:
        return NotImplemented
    return v * (g / v.square().sum(others, keepdim=True).sqrt())


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    slope = weight.reshape(-1, *[1] * (input.ndim - 2)) if weight.numel() > 1 else weight.sum()
    return torch.where(input > 0, input, input * slope)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = F.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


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
