"""Mends of operations that make, join, move and reduce tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MAX_CONSTANTS = 64  # in a list, where each becomes an operation


def empty_on_the_host(data: Any, *, dtype: Any = None, device: Any = None) -> Any:
    """A cache starts as `torch.tensor([])`, whose mere presence aborts the lowering."""
    if device is None or not isinstance(data, list | tuple) or data:
        return NotImplemented
    return torch.tensor([], dtype=dtype)


def short_list(data: Any, *, dtype: Any = None, device: Any = None) -> Any:
    """Uploaded, a list of numbers would be an input that nothing feeds. These are constants."""
    if device is None or not isinstance(data, list | tuple) or not 0 < len(data) <= _MAX_CONSTANTS:
        return NotImplemented
    if not all(isinstance(number, int | float) for number in data):
        return NotImplemented
    host = torch.tensor(data, dtype=dtype)
    return torch.cat([torch.full((1,), n, dtype=host.dtype, device=device) for n in host.tolist()])


def linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, device: Any = None) -> Any:
    dtype = dtype or torch.get_default_dtype()
    if device is None or steps < 2 or not dtype.is_floating_point or dtype.itemsize > 4:
        return NotImplemented
    return (torch.arange(steps, device=device) / (steps - 1) * (end - start) + start).to(dtype)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    kept = [tensor for tensor in tensors if tensor.numel()]
    if len(kept) in (0, len(tensors)):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return torch.cat(kept, dim).to(dtype)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """The wafer pads only floats, and only with a constant."""
    if (mode == "constant" and input.is_floating_point()) or not any(pad):
        return NotImplemented
    for pair, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = input.ndim - 1 - pair
        size = input.shape[dim]
        cut = max(-before, 0)
        parts = [input.narrow(dim, cut, size - cut - max(-after, 0))]
        if before > 0:
            parts.insert(0, _margin(input, dim, before, mode, value, at_end=False))
        if after > 0:
            parts.append(_margin(input, dim, after, mode, value, at_end=True))
        input = torch.cat(parts, dim)
    return input


def _margin(x: Tensor, dim: int, width: int, mode: str, value: Any, *, at_end: bool) -> Tensor:
    size, shape = x.shape[dim], (*x.shape[:dim], width, *x.shape[dim + 1 :])
    if mode == "constant":
        return torch.full(shape, value or 0, dtype=x.dtype, device=x.device)
    if mode == "replicate":
        return x.narrow(dim, size - 1 if at_end else 0, 1).expand(shape)
    if width > size - (mode == "reflect") or mode not in ("reflect", "circular"):
        raise RuntimeError(f"Padding in mode {mode!r} cannot add {width} to a size of {size}.")
    if mode == "circular":
        return x.narrow(dim, 0 if at_end else size - width, width)
    return x.narrow(dim, size - 1 - width if at_end else 1, width).flip(dim)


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


def roll(input: Tensor, shifts: Any, dims: Any = ()) -> Any:
    shifts, dims = (arg if isinstance(arg, Sequence) else [arg] for arg in (shifts, dims))
    if len(shifts) != len(dims) or not input.numel():
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        size = input.shape[dim]
        moved = shift % size
        ends = input.narrow(dim, size - moved, moved), input.narrow(dim, 0, size - moved)
        input = torch.cat(ends, dim)
    return input


def full(size: Sequence[int], fill_value: Any, *, dtype: Any = None, **options: Any) -> Any:
    if not (isinstance(fill_value, int) and dtype is not None and dtype.is_floating_point):
        return NotImplemented
    return torch.full(size, float(fill_value), dtype=dtype, **options)


def one_hot(input: Tensor, num_classes: int = -1) -> Any:
    if num_classes < 0:
        return NotImplemented
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()
