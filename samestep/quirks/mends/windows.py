"""Mends of operations on sliding windows: convolutions, pooling and resizing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.quirks.rewrites.pooling import per_dim


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """As a 2-D convolution of height one, which has a backward pass."""
    padding = padding if isinstance(padding, str) else (0, *per_dim(padding, 1))
    stride, dilation = (1, *per_dim(stride, 1)), (1, *per_dim(dilation, 1))
    input, weight = input.unsqueeze(-2), weight.unsqueeze(-2)
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups).squeeze(-2)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    stride, dilation = (1, *per_dim(stride, 1)), (1, *per_dim(dilation, 1))
    paddings = (0, *per_dim(padding, 1)), (0, *per_dim(output_padding, 1))
    input, weight = input.unsqueeze(-2), weight.unsqueeze(-2)
    return F.conv_transpose2d(input, weight, bias, stride, *paddings, groups, dilation).squeeze(-2)


def grouped_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """One convolution for each group or, if depthwise, one product for each element of the kernel.

    Either way the arithmetic is that of the original.
    """
    if groups == 1 or input.shape[-3] != groups * weight.shape[1]:
        return NotImplemented
    kernel = weight.shape[2:]
    if weight.shape[1] > 1 or groups <= math.prod(kernel):
        pairs = zip(input.chunk(groups, -3), weight.chunk(groups), strict=True)
        output = torch.cat([F.conv2d(x, w, None, stride, padding, dilation) for x, w in pairs], -3)
    else:
        taps = _taps(input.unsqueeze(-3), kernel, stride, padding, dilation)
        factors = weight.reshape(groups, len(weight) // groups, -1, 1, 1).unbind(2)
        products = (tap * factor for tap, factor in zip(taps, factors, strict=True))
        output = functools.reduce(torch.add, products).flatten(-4, -3)
    return output if bias is None else output + bias.reshape(-1, 1, 1)


def _taps(
    x: Tensor, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> Iterator[Tensor]:
    """For each element of a 2-D kernel, what it meets as the window slides."""
    (down, across), dilation = per_dim(stride, 2), per_dim(dilation, 2)
    reach = [gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True)]
    if padding == "same":
        margins = [(total // 2, total - total // 2) for total in reach]
    else:
        margins = [(n, n) for n in per_dim(0 if padding == "valid" else padding, 2)]
    x = F.pad(x, (*margins[1], *margins[0]))
    rows, columns = x.shape[-2] - reach[0], x.shape[-1] - reach[1]
    for i, j in itertools.product(*map(range, kernel)):
        top, left = i * dilation[0], j * dilation[1]
        yield x[..., top : top + rows : down, left : left + columns : across]


def im2col(
    input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    taps = list(_taps(input, per_dim(kernel_size, 2), stride, padding, dilation))
    return torch.stack(taps, -3).flatten(-2).flatten(-3, -2)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Any:
    if not input.ndim or step < 1 or not 0 < size <= input.shape[dimension]:
        return NotImplemented
    dim = dimension % input.ndim
    starts = torch.arange((input.shape[dim] - size) // step + 1, device=input.device) * step
    index = starts.unsqueeze(1) + torch.arange(size, device=input.device)
    return input.index_select(dim, index.flatten()).unflatten(dim, (-1, size)).movedim(dim + 1, -1)


def adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Any:
    """Of even windows. For a single one, torch would call `as_strided_`."""
    (count,) = per_dim(output_size, 1)
    return NotImplemented if input.shape[-1] % count else input.unflatten(-1, (count, -1)).mean(-1)


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Nearest and linear resizing, as look-ups along one dimension after another."""
    dims = input.ndim - 2
    linear = mode == {1: "linear", 2: "bilinear", 3: "trilinear"}.get(dims)
    nearest = mode == "nearest" and align_corners is None
    linear &= input.is_floating_point()
    if not (linear or nearest) or antialias or (size is None) == (scale_factor is None):
        return NotImplemented
    wanted = zip(per_dim(size, dims), per_dim(scale_factor, dims), strict=True)
    for dim, (new, factor) in enumerate(wanted, 2):
        old = input.shape[dim]
        new = math.floor(old * factor) if new is None else int(new)
        ratio = old / new if factor is None or recompute_scale_factor else 1 / factor
        coords = torch.arange(new, device=input.device).float()
        if nearest:
            input = input.index_select(dim, (coords * ratio).long().clamp(max=old - 1))
            continue
        if align_corners:
            coords = coords * ((old - 1) / max(new - 1, 1))
        else:
            coords = ((coords + 0.5) * ratio - 0.5).clamp(min=0)
        below = coords.long().clamp(max=old - 1)
        low, high = (input.index_select(dim, n) for n in (below, (below + 1).clamp(max=old - 1)))
        share = (coords - below).reshape(-1, *[1] * (input.ndim - 1 - dim))
        input = low + (high - low) * share.to(input.dtype)
    return input
