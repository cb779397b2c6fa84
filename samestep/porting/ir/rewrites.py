"""Rewrites operations into ones that every vendor has, and in which any number may be a tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.porting.ir.graph import COMPARISONS, MATH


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


def _reduced(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def one_at_a_time(x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        for axis in sorted((d % max(x.ndim, 1) for d in dim or range(x.ndim)), reverse=True):
            x = reduce(x, axis, keepdim)
        return x

    return one_at_a_time


def _norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if ord in (2, None):
        return torch.linalg.vector_norm(x, 2, dim, keepdim)
    if math.isinf(ord):
        return _reduced(torch.amax if ord > 0 else torch.amin)(x.abs(), dim, keepdim)
    terms = (x != 0).to(x.dtype) if ord == 0 else x.abs() if ord == 1 else x.abs().pow(ord)
    total = terms.sum(dim, keepdim) if dim else terms.sum()
    total = total.reshape([1] * x.ndim) if keepdim and not dim else total
    return total if ord in (0, 1) else total.pow(1 / ord)


def _renorm(x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    size = _norm(x, p, [d for d in range(x.ndim) if d != dim % x.ndim], keepdim=True)
    return torch.where(size > maxnorm, x * (maxnorm / (size + 1e-7)), x)


def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    most = torch.finfo(x.dtype).max
    x = torch.where(x.isnan(), _tensor(nan or 0.0, x), x)
    x = torch.where(x == math.inf, _tensor(most if posinf is None else posinf, x), x)
    return torch.where(x == -math.inf, _tensor(-most if neginf is None else neginf, x), x)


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


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    if (offset, dim1, dim2) != (0, -2, -1):
        return torch.diag_embed(x, offset, dim1, dim2)
    indices = torch.arange(x.shape[-1], device=x.device)
    return torch.where(indices.unsqueeze(-1) == indices, x.unsqueeze(-1), _tensor(0, x))


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.reshape(-1), 0)[0]
    return _kth(x, (x.shape[dim] + 1) // 2, dim, keepdim)


def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return [t.narrow(dim, k - 1, 1) if keepdim else t.select(dim, k - 1) for t in x.sort(dim)]


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., Any]:
    def both(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        return spread(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)

    return both


def _trunc(x: Tensor) -> Tensor:
    return x.sign() * x.abs().floor()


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
REWRITES: dict[str, Callable[..., Any]] = TAKE_TENSORS | {
    "linalg_vector_norm": _norm,
    "norm": _norm,
    "renorm": _renorm,
    "amax": _reduced(torch.amax),
    "amin": _reduced(torch.amin),
    "aminmax": lambda x, dim=None, keepdim=False: [
        _reduced(op)(x, None if dim is None else [dim], keepdim) for op in (torch.amin, torch.amax)
    ],
    "median": _median,
    "kthvalue": _kth,
    "std_mean": _with_mean(torch.std),
    "var_mean": _with_mean(torch.var),
    "count_nonzero": lambda x, dim=None: (x != 0).to(torch.int32).sum(dim),
    "nansum": lambda x, dim=None, keepdim=False, dtype=None: _masked_fill(x, x.isnan(), 0).sum(
        dim, keepdim
    ),
    "nan_to_num": _nan_to_num,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "diag_embed": _diag_embed,
    "trace": lambda x: x.diagonal().sum(),
    "mv": lambda a, b: (a * b).sum(-1),
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "erfc": lambda x: 1 - x.erf(),
    "asinh": lambda x: x.sign() * (x.abs() + x * x / (1 + (1 + x * x).sqrt())).log1p(),
    "atanh": lambda x: (x.log1p() - (-x).log1p()) / 2,
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "logaddexp": lambda a, b: torch.maximum(a, b) + (-(a - b).abs()).exp().log1p(),
    "copysign": lambda a, b: torch.where(_tensor(b, a) < 0, -a.abs(), a.abs()),
    "signbit": lambda x: (x < 0) | (x.reciprocal() < 0),
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "fmax": lambda a, b: torch.where((a > b) | b.isnan(), a, b),
    "fmin": lambda a, b: torch.where((a < b) | b.isnan(), a, b),
}
#: `graph.NUMBER_OPS`, where at least the first operand is a tensor.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in (*MATH, "neg", "abs", "round")},
    **{name: TAKE_TENSORS[name] for name in ("add", "sub", "mul", "pow", *COMPARISONS)},
    "truediv": operator.truediv,
    "floordiv": TAKE_TENSORS["floor_divide"],
    "mod": TAKE_TENSORS["remainder"],
    "atan2": lambda a, b: torch.atan2(a, _tensor(b, a)),
    "trunc": _trunc,
    "min": TAKE_TENSORS["clamp_max"],
    "max": _clamp,
    "float": lambda x: x,
}
