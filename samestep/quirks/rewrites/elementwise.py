"""Rewrites of activations, other elementwise operators, and products with a bias."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.reductions import widened


def _as_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    positive = x > 0
    below = alpha * (x.masked_fill(positive, 0) * input_scale).expm1()
    return scale * torch.where(positive, x, below)


def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


def glu(x: Tensor, dim: int = -1) -> Any:
    if not x.ndim or x.shape[dim] % 2:
        return NotImplemented
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


def log1p(x: Tensor) -> Tensor:
    """Near 0, where `1 + x` would lose its digits, by the series of 2 artanh(x / (2 + x))."""
    wide = widened(_as_float(x))
    far = wide.abs() > 0.25
    near = wide.masked_fill(far, 0)
    ratio = near / (2 + near)
    square = ratio * ratio
    series = 2 * ratio * (1 + square * (1 / 3 + square * (1 / 5 + square / 7)))
    return torch.where(far, (1 + wide).log(), series).to(_as_float(x).dtype)


def expm1(x: Tensor) -> Tensor:
    """Near 0, where `exp(x) - 1` would cancel, by its series."""
    wide = widened(_as_float(x))
    far = wide.abs() > 0.25
    near, series = wide.masked_fill(far, 0), torch.ones_like(wide)
    for power in range(7, 1, -1):
        series = 1 + series * near / power
    return torch.where(far, wide.exp() - 1, near * series).to(_as_float(x).dtype)


def integer_division(x: Any, y: Any, *, rounding_mode: str | None = "floor") -> Any:
    """XLA divides integers in float32, which is wrong past 2**24. Its remainders are exact."""
    dtype = torch.result_type(x, y)
    if rounding_mode is None or dtype not in (torch.int32, torch.int64):
        return NotImplemented
    x = x if isinstance(x, Tensor) else torch.full_like(y, x, dtype=dtype)
    multiple = x - (x.remainder(y) if rounding_mode == "floor" else x.fmod(y))
    quotient = torch.zeros_like(multiple)
    for _ in range(3):  # each finds over 21 more bits
        quotient = quotient + ((multiple - quotient * y).float() / y).round().to(dtype)
    return quotient


def broadcast(op: Any, *operands: Tensor | None) -> Any:
    """For an operator that would not broadcast its tensors itself."""
    tensors = [operand for operand in operands if operand is not None]
    if len({tensor.shape for tensor in tensors}) == 1:
        return NotImplemented
    expanded = iter(torch.broadcast_tensors(*tensors))
    return op(*(None if operand is None else next(expanded) for operand in operands))


def exponential(x: Tensor, rate: float = 1, *, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    return x.copy_(-torch.log1p(-torch.rand_like(widened(x))) / rate)
