"""Mends of operations that make, join, move and reduce tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def empty_on_the_host(data: Any, *, dtype: Any = None, device: Any = None) -> Any:
    """A cache starts as `torch.tensor([])`, whose mere presence aborts the lowering."""
    if device is None or not isinstance(data, list | tuple) or data:
        return NotImplemented
    return torch.tensor([], dtype=dtype)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    kept = [tensor for tensor in tensors if tensor.numel()]
    if len(kept) in (0, len(tensors)):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return torch.cat(kept, dim).to(dtype)


def _are_bools(*values: object) -> bool:
    return all(isinstance(value, Tensor) and value.dtype is torch.bool for value in values)


def bool_product(input: Any, other: Any) -> Any:
    if not _are_bools(input, other) or input.shape == other.shape:
        return NotImplemented
    return torch.logical_and(*torch.broadcast_tensors(input, other))


def _into(name: str, mask: Tensor, other: Any) -> Any:
    if not _are_bools(mask, other):
        return NotImplemented
    # An expanded view cannot be written to. `mask |= other` binds its name to what we return.
    repeats = mask._base is not None and mask._base.numel() < mask.numel()  # noqa: SLF001
    return getattr(mask, name if repeats else f"{name}_")(other.expand_as(mask))


or_into = functools.partial(_into, "logical_or")
and_into = functools.partial(_into, "logical_and")


def expand_by_nothing(input: Tensor, *sizes: Any) -> Any:
    """The tracer cannot write to an expanded mask, even if it has gained nothing."""
    if input.dtype is not torch.bool or len(sizes) != input.ndim:
        return NotImplemented
    pairs = zip(sizes, input.shape, strict=True)
    return input[...] if all(new in (-1, old) for new, old in pairs) else NotImplemented


def full(size: Sequence[int], fill_value: Any, *, dtype: Any = None, **options: Any) -> Any:
    if not (isinstance(fill_value, int) and dtype is not None and dtype.is_floating_point):
        return NotImplemented
    return torch.full(size, float(fill_value), dtype=dtype, **options)


def one_hot(input: Tensor, num_classes: int = -1) -> Any:
    if num_classes < 0:
        return NotImplemented
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()
