"""Rewrites of operators on sliding windows, as look-ups along one dimension after another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.reductions import widened

aten = torch.ops.aten
Sizes = Sequence[int]


def per_dim(value: Any, dims: int) -> tuple[Any, ...]:
    """An option that may be given once, or once for each dimension."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * dims if len(values) == 1 else values


def _windows(x: Tensor, dim: int, starts: Tensor, ends: Tensor, taps: range, fill: float) -> Tensor:
    """Splits `dim` into windows and their taps. A tap outside its window or `x` is `fill`."""
    size = x.shape[dim]
    indices = starts.unsqueeze(1) + torch.arange(0, taps.stop, taps.step, device=x.device)
    outside = (indices < 0).logical_or(indices >= ends.clamp(max=size).unsqueeze(1))
    windows = x.index_select(dim, indices.clamp(0, size - 1).flatten()).unflatten(
        dim, indices.shape
    )
    outside = outside.reshape(*indices.shape, *[1] * (x.ndim - 1 - dim))
    return windows.masked_fill(outside.expand(windows.shape), fill)


def _starts(x: Tensor, dim: int, reach: int, stride: int, padding: int, ceil_mode: bool) -> Tensor:
    size = x.shape[dim]
    count = (size + 2 * padding - reach + (stride - 1) * ceil_mode) // stride + 1
    count -= (count - 1) * stride >= size + padding  # no window may start in the padding
    return torch.arange(count, device=x.device) * stride - padding


def _averaged(sums: Tensor, dim: int, counts: Tensor) -> Tensor:
    return sums / counts.to(sums.dtype).reshape(-1, *[1] * (sums.ndim - 1 - dim))


def avg_pool(
    dims: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Any:
    """With `ceil_mode` or a divisor."""
    if not (ceil_mode or divisor):
        return NotImplemented
    output = widened(x)
    options = (per_dim(option, dims) for option in (kernel, stride or kernel, padding))
    for dim, (width, step, pad) in enumerate(zip(*options, strict=True), x.ndim - dims):
        starts, size = _starts(x, dim, width, step, pad, ceil_mode), x.shape[dim]
        output = _windows(output, dim, starts, starts + width, range(width), 0).sum(dim + 1)
        margin = pad if count_include_pad else 0
        counts = (starts + width).clamp(max=size + margin) - starts.clamp(min=-margin)
        output = output if divisor else _averaged(output, dim, counts)
    return (output / divisor if divisor else output).to(x.dtype)


def adaptive_avg_pool(x: Tensor, output_size: Sizes) -> Any:
    """With windows of unequal sizes."""
    first = x.ndim - len(output_size)
    if not any(size % count for size, count in zip(x.shape[first:], output_size, strict=True)):
        return NotImplemented
    output = widened(x)
    for dim, count in enumerate(output_size, first):
        size, numbers = x.shape[dim], torch.arange(count, device=x.device)
        starts, ends = numbers * size // count, (numbers * size + (size + count - 1)) // count
        windows = _windows(output, dim, starts, ends, range(size // count + 2), 0)
        output = _averaged(windows.sum(dim + 1), dim, ends - starts)
    return output.to(x.dtype)


def max_pool_with_indices(
    dims: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    """With dilation."""
    if set(dilation) == {1}:
        return NotImplemented
    first = x.ndim - dims
    indices = torch.arange(math.prod(x.shape[first:]), device=x.device).reshape(x.shape[first:])
    values, indices = x, indices.expand(x.shape)
    options = [per_dim(o, dims) for o in (kernel, stride or kernel, padding, dilation)]
    # From the last dimension, so that a tie goes to the first element in row-major order.
    for dim, (width, step, pad, gap) in reversed([*enumerate(zip(*options, strict=True), first)]):
        taps = range(0, gap * (width - 1) + 1, gap)
        starts = _starts(x, dim, taps.stop, step, pad, ceil_mode)
        values = _windows(values, dim, starts, starts + taps.stop, taps, -math.inf)
        indices = _windows(indices, dim, starts, starts + taps.stop, taps, 0)
        best = values.argmax(dim + 1, keepdim=True)
        values, indices = (t.gather(dim + 1, best).squeeze(dim + 1) for t in (values, indices))
    return values, indices


def max_pool(dims: int, *args: Any) -> Any:
    result = max_pool_with_indices(dims, *args)
    return result if result is NotImplemented else result[0]


def pad(reflect: bool, x: Tensor, padding: Sizes) -> Tensor:
    """By reflection, or else by replication. Negative padding crops."""
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        last = x.shape[-back] - 1
        if reflect and max(before, after) > last:
            raise RuntimeError(
                f"Padding by reflection must be less than the size, {last + 1}, not {padding}."
            )
        indices = torch.arange(-before, last + 1 + after, device=x.device)
        indices = last - (last - indices.abs()).abs() if reflect else indices.clamp(0, last)
        x = x.index_select(x.ndim - back, indices)
    return x


def cropping_pad(reflect: bool, x: Tensor, padding: Sizes) -> Any:
    return pad(reflect, x, padding) if min(padding) < 0 else NotImplemented


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    blocks = x.unflatten(-3, (-1, factor, factor))
    return blocks.movedim((-4, -3), (-3, -1)).flatten(-2).flatten(-3, -2).clone()
