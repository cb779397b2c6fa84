"""Rewrites of basic operators, in the forms that Cerebras does not lower. Others rest on these."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites import reductions
from samestep.utils.trees import map_tensors

aten = torch.ops.aten


def integer_bits(op: Any, *operands: Any) -> Any:
    """The wafer's integers have 32 bits, whatever torch calls them."""
    if operands[0].dtype is not torch.int64:
        return NotImplemented
    return op(*map_tensors(Tensor.int, operands)).long()


def rsub(x: Tensor, other: Tensor, *, alpha: float = 1) -> Tensor:
    return other - x * alpha


def reduction(op: Any, x: Tensor, dim: Sequence[int] | None = None, *args: Any, **kw: Any) -> Any:
    """Over dimensions that are not listed in ascending order, or of a 0-dim tensor."""
    if not x.ndim:
        return op(x.reshape(1), [0], *args, **kw).reshape(())
    if not all(-x.ndim <= d < x.ndim for d in dim or ()):
        return NotImplemented
    ascending = sorted(d % x.ndim for d in dim or range(x.ndim))
    return NotImplemented if ascending == dim else op(x, ascending, *args, **kw)


def vector_norm(x: Tensor, order: float = 2, dim: Any = None, *args: Any, dtype: Any = None) -> Any:
    ascending = sorted(d % x.ndim for d in dim) if dim and x.ndim else dim
    if order == 2 and x.ndim and (dim != ascending or dtype not in (None, x.dtype)):
        return torch.linalg.vector_norm(x.to(dtype or x.dtype), 2, ascending, *args)
    return reductions.vector_norm(x, order, dim, *args, dtype=dtype)


def where(condition: Tensor, a: Tensor, b: Tensor) -> Any:
    """Of tensors that differ in shape or dtype, or have no dimension."""
    if condition.shape == a.shape == b.shape and a.ndim and a.dtype is b.dtype:
        return NotImplemented
    shape, dtype = (
        torch.broadcast_shapes(condition.shape, a.shape, b.shape),
        torch.result_type(a, b),
    )
    sides = (condition, *(side.to(condition.device, dtype) for side in (a, b)))
    condition, a, b = (side.expand(shape or (1,)) for side in sides)
    return torch.where(condition, a, b).reshape(shape)


def stack(tensors: list[Tensor], dim: int = 0) -> Any:
    """Of several dtypes, as the vendor's own casts may leave them."""
    if len(dtypes := {tensor.dtype for tensor in tensors}) < 2:
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, dtypes)
    return torch.stack([tensor.to(dtype) for tensor in tensors], dim)


def copy(x: Tensor, source: Any, non_blocking: bool = False) -> Any:
    """From a tensor that must be broadcast."""
    if not isinstance(source, Tensor) or source.shape == x.shape or source.device != x.device:
        return NotImplemented
    return x.copy_(source.expand(x.shape))


def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Any:
    """By a larger mask, or with a tensor."""
    if isinstance(value, Tensor):
        return torch.where(mask, value.to(x.device, x.dtype), x)
    shape = torch.broadcast_shapes(x.shape, mask.shape)
    if shape == x.shape and shape:
        return NotImplemented
    return x.expand(shape or (1,)).masked_fill(mask.expand(shape or (1,)), value).reshape(shape)


def linspace(start: float, end: float, steps: int, *, dtype: Any = None, **options: Any) -> Any:
    """Each half from its own end, as torch's is."""
    index, step = torch.arange(steps, device=options["device"]), (end - start) / max(steps - 1, 1)
    sides = index.float() * step + float(start), (index - (steps - 1)).float() * step + float(end)
    return torch.where(index < max(steps // 2, 1), *sides).to(dtype or torch.get_default_dtype())


def shift(left: bool, x: Tensor, bits: Tensor | int) -> Tensor:
    if isinstance(bits, Tensor):  # a product over the bits of `bits`, which stays exact
        factor: Any = math.prod(1 + (bits // 2**n % 2) * (2**2**n - 1) for n in range(5))
    else:
        factor = 2**bits
    return x * factor if left else x.div(factor, rounding_mode="floor")


def for_each(op: Any, in_place: bool, tensors: list[Tensor], *args: Any) -> Any:
    """A `_foreach_` operator, whose own loop would pass by the rewrite of `op`."""
    columns = (arg if isinstance(arg, list) else [arg] * len(tensors) for arg in args)
    results = list(map(op, tensors, *columns))
    return None if in_place else results
