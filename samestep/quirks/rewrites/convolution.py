"""Rewrites of convolutions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.building import along, per_dim, widened

aten = torch.ops.aten
Sizes = Sequence[int]


def with_wide_bias(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """In half precision, with the bias added in float32, so that its gradient is summed in that."""
    if bias is None or not bias.requires_grad or x.dtype not in (torch.bfloat16, torch.float16):
        return NotImplemented
    output = aten.convolution(x, weight, None, *options)
    return (widened(output) + along(widened(bias), 1, x.ndim)).to(output.dtype)


def as_2d(op: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> Tensor:
    """A 1-D convolution as `op`, a 2-D one of height one, which has a backward pass."""

    def raised(name: str, option: Any) -> Any:
        return [0 if "padding" in name else 1, *option] if isinstance(option, list) else option

    names = [argument.name for argument in op._schema.arguments[3:]]  # noqa: SLF001
    return op(x.unsqueeze(-2), weight.unsqueeze(-2), bias, *map(raised, names, options)).squeeze(-2)


def grouped(
    op: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Any:
    """One convolution for each group or, if depthwise, one product for each element of the kernel.

    Either way the arithmetic is that of the original.
    """
    kernel, channel = weight.shape[2:], 1 - weight.ndim
    if groups == 1 or x.shape[channel] != groups * weight.shape[1]:
        return NotImplemented
    stride, dilation = per_dim(stride, len(kernel)), per_dim(dilation, len(kernel))
    padding = padding if isinstance(padding, str) else per_dim(padding, len(kernel))
    if weight.shape[1] > 1 or groups <= math.prod(kernel):
        pairs = zip(x.chunk(groups, channel), weight.chunk(groups), strict=True)
        output = torch.cat([op(*pair, None, stride, padding, dilation) for pair in pairs], channel)
    else:
        taps = _taps(x.unsqueeze(channel), kernel, stride, padding, dilation)
        factors = weight.reshape(groups, len(weight) // groups, -1, *[1] * len(kernel)).unbind(2)
        products = (widened(tap) * factor for tap, factor in zip(taps, factors, strict=True))
        output = functools.reduce(torch.add, products).flatten(channel - 1, channel).to(x.dtype)
    return output if bias is None else output + along(bias, channel, output.ndim)


def grouped_transposed(
    op: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    output_padding: Sizes = (0,),
    groups: int = 1,
    dilation: Sizes = (1,),
) -> Any:
    if groups == 1:
        return NotImplemented
    sizes = [per_dim(size, weight.ndim - 2) for size in (stride, padding, output_padding, dilation)]
    channel, options = 1 - weight.ndim, (None, *sizes[:3], 1, sizes[3])
    pairs = zip(x.chunk(groups, channel), weight.chunk(groups), strict=True)
    output = torch.cat([op(*pair, *options) for pair in pairs], channel)
    return output if bias is None else output + along(bias, channel, output.ndim)


def _taps(
    x: Tensor, kernel: Sizes, stride: Sizes, padding: Any, dilation: Sizes
) -> Iterator[Tensor]:
    """For each element of a kernel, what it meets as the window slides."""
    dims = len(kernel)
    stride, dilation = per_dim(stride, dims), per_dim(dilation, dims)
    reach = [gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True)]
    if padding == "same":
        margins = [(total // 2, total - total // 2) for total in reach]
    else:
        margins = [(n, n) for n in per_dim(0 if padding == "valid" else padding, dims)]
    x = aten.constant_pad_nd(x, [side for pair in reversed(margins) for side in pair])
    spans = [size - total for size, total in zip(x.shape[-dims:], reach, strict=True)]
    for tap in itertools.product(*map(range, kernel)):
        sides = zip(tap, dilation, spans, stride, strict=True)
        window: Any = [slice(n * gap, n * gap + span, step) for n, gap, span, step in sides]
        yield x[(..., *window)]


def im2col(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    taps = list(_taps(x, kernel, stride, padding, dilation))
    return torch.stack(taps, -3).flatten(-2).flatten(-3, -2)
