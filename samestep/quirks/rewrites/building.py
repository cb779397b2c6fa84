"""What rewrites are built from: wider dtypes, broadcasting, and gradients given by hand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


def widened(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def per_dim(value: Any, dims: int) -> tuple[Any, ...]:
    """An option that may be given once, or once for each dimension."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * dims if len(values) == 1 else values


def along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    """`vector`, shaped to broadcast along `dim` of a tensor with `ndim` dimensions."""
    return vector.reshape(-1, *[1] * (ndim - 1 - dim % ndim))


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`."""
    return along(torch.arange(x.shape[dim], device=x.device), dim, x.ndim).expand(x.shape)


def pointwise(formula: Function, *, keeps_integers: bool = False, exact: bool = True) -> Function:
    """A rewrite that gives `formula` its tensors broadcast, with a dimension, and widened.

    So it rounds once, as torch's kernel does. Unless it is `exact`, float64 stays the vendor's.
    """

    def rewrite(*args: Any, **kwargs: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        dtype = torch.result_type(tensors[0], tensors[-1])
        if dtype.is_complex or (dtype is torch.float64 and not exact):
            return NotImplemented
        dtype = dtype if dtype.is_floating_point or keeps_integers else torch.float32
        wide = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)
        device = max((tensor.device for tensor in tensors), key=lambda d: d.type != "cpu")
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
        operands = (
            arg.to(device, wide).expand(shape or (1,)) if isinstance(arg, Tensor) else arg
            for arg in args
        )
        result = formula(*operands, **kwargs).reshape(shape)
        return result if result.dtype is torch.bool else result.to(dtype)

    return rewrite


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Function, slope: Function) -> Any:
        ctx.save_for_backward(x)
        ctx.slope = slope
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * ctx.slope(*ctx.saved_tensors), None, None


def with_slope(slope: Function) -> Callable[[Function], Function]:
    """Gives a function of one tensor its exact derivative, in place of its approximation's."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def differentiable(x: Tensor) -> Any:
            return _WithSlope.apply(x, function, slope) if x.requires_grad else function(x)

        return differentiable

    return decorate


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def with_gradient_of(value: Tensor, surrogate: Tensor) -> Any:
    """`value`, whose gradient goes to `surrogate`."""
    return _WithGradientOf.apply(value.detach(), surrogate) if surrogate.requires_grad else value
