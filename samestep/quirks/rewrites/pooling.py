"""Rewrites of operators on sliding windows, as look-ups along one dimension after another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.building import along, per_dim, widened

aten = torch.ops.aten
Sizes = Sequence[int]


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
    return sums / along(counts.to(sums.dtype), dim, sums.ndim)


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


def _adaptive(x: Tensor, dim: int, count: int) -> tuple[Tensor, Tensor, range]:
    """The starts, ends and taps of `count` windows that cover `dim`."""
    size, numbers = x.shape[dim], torch.arange(count, device=x.device)
    ends = (numbers * size + (size + count - 1)) // count
    return numbers * size // count, ends, range(size // count + 2 * bool(size % count))


def adaptive_avg_pool(x: Tensor, output_size: Sizes) -> Tensor:
    output = widened(x)
    for dim, count in enumerate(output_size, x.ndim - len(output_size)):
        if x.shape[dim] % count == 0:
            output = output.unflatten(dim, (count, -1)).mean(dim + 1)
            continue
        starts, ends, taps = _adaptive(x, dim, count)
        sums = _windows(output, dim, starts, ends, taps, 0).sum(dim + 1)
        output = _averaged(sums, dim, ends - starts)
    return output.to(x.dtype)


def _maxima(x: Tensor, windows: Sequence[tuple[Tensor, Tensor, range]]) -> tuple[Tensor, Tensor]:
    """The largest in each window of the last dimensions, and its index in them."""
    first = x.ndim - len(windows)
    indices = torch.arange(math.prod(x.shape[first:]), device=x.device).reshape(x.shape[first:])
    values, indices = x, indices.expand(x.shape)
    # From the last dimension, so that a tie goes to the first element in row-major order.
    for dim, window in reversed([*enumerate(windows, first)]):
        values, indices = (
            _windows(values, dim, *window, -math.inf),
            _windows(indices, dim, *window, 0),
        )
        best = values.argmax(dim + 1, keepdim=True)
        values, indices = (t.gather(dim + 1, best).squeeze(dim + 1) for t in (values, indices))
    return values, indices


def adaptive_max_pool(x: Tensor, output_size: Sizes) -> tuple[Tensor, Tensor]:
    counts = enumerate(output_size, x.ndim - len(output_size))
    return _maxima(x, [_adaptive(x, dim, count) for dim, count in counts])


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
    options, windows = [per_dim(o, dims) for o in (kernel, stride or kernel, padding, dilation)], []
    for dim, (width, step, pad, gap) in enumerate(zip(*options, strict=True), x.ndim - dims):
        if 2 * pad > width:
            raise RuntimeError(f"pad should be at most half of kernel size, but got {pad}.")
        taps = range(0, gap * (width - 1) + 1, gap)
        starts = _starts(x, dim, taps.stop, step, pad, ceil_mode)
        windows.append((starts, starts + taps.stop, taps))
    return _maxima(x, windows)


def max_pool(dims: int, *args: Any) -> Any:
    result = max_pool_with_indices(dims, *args)
    return result if result is NotImplemented else result[0]
