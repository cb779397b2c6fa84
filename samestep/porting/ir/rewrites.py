"""Rewrites operations so that any number in them may be a tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samestep.porting.ir.graph import COMPARISONS, MATH
from samestep.quirks.rewrites import elementwise


def _tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    value = float(value) if like.is_floating_point() else value
    return torch.full((), value, dtype=like.dtype, device=like.device)


def _times(value: Any, factor: Any) -> Any:
    return value if not isinstance(factor, Tensor) and factor == 1 else value * factor


def _plus_product(base: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    ignored = not isinstance(beta, Tensor) and beta == 0  # even if it is not finite
    return _times(product, alpha) if ignored else _times(base, beta) + _times(product, alpha)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None:
        x = torch.maximum(x, min) if isinstance(min, Tensor) else x.clamp(min=min)
    if max is not None:
        x = torch.minimum(x, max) if isinstance(max, Tensor) else x.clamp(max=max)
    return x


def _pow(base: Any, exponent: Any) -> Tensor:
    if not isinstance(base, Tensor):
        exponent = exponent if exponent.is_floating_point() else exponent.float()
    return torch.pow(_tensor(base, exponent), exponent)


def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, _tensor(value, x).to(x.dtype), x)


def _slice_scatter(
    x: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if step != 1:
        return torch.slice_scatter(x, src, dim, start, end, step)
    start, size = slice(start, end).indices(x.shape[dim])[0], src.shape[dim]
    after = x.narrow(dim, start + size, x.shape[dim] - start - size)
    pieces = x.narrow(dim, 0, start), src, after
    return torch.cat([piece for piece in pieces if piece.shape[dim]], dim)


def _select_scatter(x: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return _slice_scatter(x, src.unsqueeze(dim), dim, index % x.shape[dim])


def _divisor(b: Any) -> Any:
    """Integer division raises for a zero, even on the side of a branch that is not taken."""
    whole = isinstance(b, Tensor) and not b.is_floating_point()
    return torch.where(b == 0, torch.ones_like(b), b) if whole else b


#: These get their numbers as tensors, wherever those can change.
TAKE_TENSORS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + _times(b, alpha),
    "sub": lambda a, b, alpha=1: a - _times(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _times(a, alpha),
    "mul": operator.mul,
    "div": lambda a, b, rounding_mode=None: torch.div(
        a, _divisor(b) if rounding_mode else b, rounding_mode=rounding_mode
    ),
    "floor_divide": lambda a, b: torch.div(a, _divisor(b), rounding_mode="floor"),
    "remainder": lambda a, b: torch.remainder(_tensor(a, b), _divisor(b)),
    "fmod": lambda a, b: torch.fmod(a, _divisor(b)),
    "pow": _pow,
    "addcmul": lambda x, a, b, value=1: x + _times(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _times(a, value) / b,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "masked_fill": _masked_fill,
    "addmm": lambda x, a, b, beta=1, alpha=1: _plus_product(x, a @ b, beta, alpha),
    "baddbmm": lambda x, a, b, beta=1, alpha=1: _plus_product(x, a @ b, beta, alpha),
    "addmv": lambda x, a, b, beta=1, alpha=1: _plus_product(x, (a * b).sum(-1), beta, alpha),
    "addr": lambda x, a, b, beta=1, alpha=1: _plus_product(x, a[:, None] * b, beta, alpha),
    **{name: getattr(operator, name) for name in COMPARISONS},
}
#: The vendors' rewrites would serve, but these also let a kernel be made of the rule.
_FORMULAS = "asinh atanh copysign exp2 frac hypot logaddexp signbit trunc"
REWRITES: dict[str, Callable[..., Any]] = TAKE_TENSORS | {
    **{name: getattr(elementwise, name) for name in _FORMULAS.split()},
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
}
#: `graph.NUMBER_OPS`, where at least the first operand is a tensor.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in (*MATH, "neg", "abs", "round")},
    **{name: TAKE_TENSORS[name] for name in ("add", "sub", "mul", "pow", *COMPARISONS)},
    "truediv": operator.truediv,
    "floordiv": TAKE_TENSORS["floor_divide"],
    "mod": TAKE_TENSORS["remainder"],
    "atan2": lambda a, b: torch.atan2(a, _tensor(b, a)),
    "trunc": elementwise.trunc,
    "min": TAKE_TENSORS["clamp_max"],
    "max": _clamp,
    "float": lambda x: x,
}
