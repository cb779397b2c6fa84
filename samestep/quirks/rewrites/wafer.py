"""Rewrites of operators, or forms of them, for which Cerebras has no lowering."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.indexing import Indices, diagonal_scatter, has_mask, put_by_mask
from samestep.quirks.rewrites.reductions import normalized, widened
from samestep.utils.trees import map_tensors

aten = torch.ops.aten


def repeat(x: Tensor, times: Sequence[int]) -> Any:
    """With more dimensions than `x` has."""
    extra = len(times) - x.ndim
    return x.reshape(*[1] * extra, *x.shape).repeat(times) if extra > 0 else NotImplemented


def index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    """The wafer has the gradient of a look-up only along the first dimension."""
    if not x.ndim:
        return x.clone()
    if dim % x.ndim == 0 or not x.requires_grad:
        return NotImplemented
    return x.transpose(0, dim).index_select(0, index).transpose(0, dim)


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    rows, added = (torch.atleast_1d(t).transpose(0, dim) for t in (x, source))
    added = added if alpha == 1 else added * alpha
    return rows.index_put((index.flatten(),), added, True).transpose(0, dim).reshape(x.shape)


def integer_bits(op: Any, *operands: Any) -> Any:
    """The wafer's integers have 32 bits, whatever torch calls them."""
    if operands[0].dtype is not torch.int64:
        return NotImplemented
    return op(*map_tensors(Tensor.int, operands)).long()


def matrix_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix.mm(vector.unsqueeze(1)).squeeze(1)


def rsub(x: Tensor, other: Tensor, *, alpha: float = 1) -> Tensor:
    return other - x * alpha


def nan_to_num(
    x: Tensor, nan: float | None = None, high: float | None = None, low: float | None = None
) -> Tensor:
    if not x.is_floating_point():
        return x.clone()
    info = torch.finfo(x.dtype)
    x = x.masked_fill(x.isnan(), nan or 0)
    x = x.masked_fill(x > info.max, info.max if high is None else high)
    return x.masked_fill(x < info.min, info.min if low is None else low)


def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    """In float32, with torch's floor of -100 under each logarithm."""

    def log(p: Tensor) -> Tensor:
        return p.masked_fill(p == 0, 1).log().clamp(min=-100).masked_fill(p == 0, -100)

    loss = (widened(target) - 1) * log(1 - widened(x)) - widened(target) * log(widened(x))
    loss = loss if weight is None else loss * weight
    return (loss, loss.mean(), loss.sum())[reduction].to(x.dtype)


def unbatched_adaptive_avg_pool(x: Tensor, output_size: Sequence[int]) -> Any:
    if x.ndim != 3:
        return NotImplemented
    return aten.adaptive_avg_pool2d(x[None], output_size)[0]


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    """In eval mode, or without running statistics, a weight or a bias."""
    if mean is None or variance is None:
        dims, wide = [0, *range(2, x.ndim)], widened(x)
        variance = (wide - wide.mean(dims, keepdim=True)).square().mean(dims)
        return normalized(x, weight, bias, wide.mean(dims), variance, eps)
    if not training:
        return normalized(x, weight, bias, mean, variance, eps)
    if weight is not None and bias is not None:
        return NotImplemented
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    return torch.batch_norm(x, weight, bias, mean, variance, True, momentum, eps, cudnn)


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    """With groups, as one convolution for each."""
    if groups == 1:
        return NotImplemented
    pairs = zip(x.chunk(groups, -3), weight.chunk(groups), strict=True)
    options: Any = None, stride, padding, output_padding, 1, dilation
    output = torch.cat([torch.conv_transpose2d(*pair, *options) for pair in pairs], -3)
    return output if bias is None else output + bias.reshape(-1, 1, 1)


def over_dimensions(
    op: Any, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False
) -> Any:
    """`all` or `any`, along one dimension after another."""
    if dim is not None and not dim:
        return NotImplemented
    for d in sorted((d % max(x.ndim, 1) for d in dim or range(max(x.ndim, 1))), reverse=True):
        x = op.overloadpacket.dim(x, d, keepdim)
    return x


def sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    return NotImplemented if stable else aten.sort.default(x, dim, descending)


def argsort(x: Tensor, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    return NotImplemented if stable else aten.sort.default(x, dim, descending)[1]


def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side = x.shape[-1] + abs(offset)
    matrices = diagonal_scatter(x.new_zeros(*x.shape[:-1], side, side), x, offset, -2, -1)
    return matrices.movedim((-2, -1), (dim1, dim2))


def _as_rows(x: Tensor, indices: Indices) -> tuple[Tensor, Tensor, list[int], int]:
    """Advanced indexing as one look-up along the first dimension.

    Gives those rows, the index into them, the indexed dimensions, and where torch puts the index's.
    """
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    flat: Any = 0
    for dim in dims:
        index: Any = indices[dim]
        flat = flat * x.shape[dim] + index.long() + (index < 0).long() * x.shape[dim]
    rows = x.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
    return rows, flat, dims, dims[0] if dims[-1] - dims[0] < len(dims) else 0


def look_up(x: Tensor, indices: Indices) -> Any:
    """`x[:, rows, columns]`, with tensors of integers."""
    if has_mask(indices) or all(index is None for index in indices[1:]):
        return NotImplemented
    rows, flat, _, first = _as_rows(x, indices)
    return rows[flat].movedim(list(range(flat.ndim)), list(range(first, first + flat.ndim)))


def put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    """`x[:, rows, columns] = values`."""
    if has_mask(indices):
        return put_by_mask(x, indices, values, accumulate)
    if accumulate and all(index is None for index in indices[1:]):
        return NotImplemented
    rows, flat, dims, first = _as_rows(x, indices)
    rest = rows.shape[1:]
    values = values.expand(*rest[:first], *flat.shape, *rest[first:])
    values = values.movedim(list(range(first, first + flat.ndim)), list(range(flat.ndim)))
    values = values.reshape(-1, *rest)
    targets = flat.reshape(-1, *[1] * len(rest)).expand(values.shape)
    rows = rows.scatter_add(0, targets, values) if accumulate else rows.scatter(0, targets, values)
    result = rows.reshape(*(x.shape[dim] for dim in dims), *rest)
    return result.movedim(list(range(len(dims))), dims)
