"""The exact top k by magnitude, with ties going to the lower index on every backend."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from samestep.engine.fusion import native
from samestep.engine.fusion.kernel import require_memory

_ROW_WIDTHS = (128, 32)  # wide rows are quicker to scan, but more of their elements are kept
_AS_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


def top_k(
    tensors: Sequence[Tensor], counts: Sequence[int], eager: bool, fused: bool | None = False
) -> list[Tensor]:
    """For each tensor, the row-major indices of its `count` largest elements, in any order.

    NaN counts as infinite. `fused` is True to compile or fail, None to try, and False not to.
    """
    for tensor, k in zip(tensors, counts, strict=True):
        if not 0 < k <= tensor.numel():
            raise ValueError(f"There is no top {k} of {tensor.numel()} elements.")
    if eager and fused is not False and tensors and tensors[0].dtype in _AS_INTEGERS:
        dtype = tensors[0].dtype
        plain = all(type(t) is Tensor and t.is_cpu and t.dtype == dtype for t in tensors)
        if plain and (library := native.load(_source(dtype), required=fused is True)):
            return _select_natively(library, tensors, counts)
    return [_select_one(t.reshape(-1), k, eager) for t, k in zip(tensors, counts, strict=True)]


@functools.cache
def _source(dtype: torch.dtype) -> str:
    infinite = torch.tensor(math.inf, dtype=dtype, device="cpu").view(_AS_INTEGERS[dtype]).item()
    header = f"typedef int{8 * dtype.itemsize}_t Key;\n#define INFINITE {infinite}\n"
    return header + Path(__file__).with_suffix(".c").read_text()


def _select_natively(
    library: ctypes.CDLL, tensors: Sequence[Tensor], counts: Sequence[int]
) -> list[Tensor]:
    """One call to top_k.c for all tensors. It reads each in place, and so in memory order."""
    laid_out = list(map(_in_memory_order, tensors))
    rows = [(t.data_ptr(), t.numel(), k, -1) for (t, _), k in zip(laid_out, counts, strict=True)]
    table, chosen = np.array(rows, np.int64), np.empty(sum(counts), np.int64)
    library.top_k(native.threads(), ctypes.c_int64(len(rows)), table.ctypes, chosen.ctypes)
    ties = table[:, -1].tolist()
    if -1 in ties:
        raise MemoryError("Too little host memory is left to find a tensor's largest elements.")
    found = list(torch.from_numpy(chosen).split_with_sizes(counts))
    for i, (tensor, order) in enumerate(laid_out):
        if order and ties[i]:  # ties were broken in memory order, which is not row-major here
            (found[i],) = _select_natively(library, [tensors[i].contiguous()], [counts[i]])
        elif order:
            along = dict(zip(order, np.unravel_index(found[i].numpy(), tensor.shape), strict=True))
            indices = np.ravel_multi_index([along[d] for d in sorted(order)], tensors[i].shape)
            found[i] = torch.from_numpy(indices)
    return found


def _in_memory_order(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """An aligned, contiguous form of `tensor`, and the permutation that gave it, if any did."""
    require_memory(tensor)
    if tensor.is_contiguous():
        return (tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor), []
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    if (permuted := tensor.permute(order)).is_contiguous():
        return _in_memory_order(permuted)[0], order
    return tensor.contiguous(), []


def _select_one(values: Tensor, k: int, eager: bool) -> Tensor:
    if k == len(values):
        return torch.arange(k, device=values.device)
    if eager and values.device.type == "cpu":
        return torch.from_numpy(_narrow_then_select(values, k))
    return _select_in_graph(values, k)


def _select_in_graph(values: Tensor, k: int) -> Tensor:
    size = len(values)
    scores = torch.where(values.isnan(), torch.full_like(values, math.inf), values.abs())
    cutoff = scores.topk(k).values[k - 1]
    # Vendors break ties as they please, so choose again among keys that are all different.
    dtype = torch.int32 if size < 2**30 else torch.int64
    priority = size - torch.arange(size, dtype=dtype, device=values.device)
    keys = (scores >= cutoff).to(dtype) * priority + (scores > cutoff).to(dtype) * size
    return keys.topk(k).indices


def _narrow_then_select(values: Tensor, k: int) -> np.ndarray:
    """Cut into rows, and search only those whose peak reaches the k-th highest peak."""
    array = values.numpy()
    width = next((width for width in _ROW_WIDTHS if len(array) >= 3 * k * width), None)
    if width is None:
        return _select(array, k)
    rows = values[: len(array) // width * width].view(-1, width)
    peaks = np.maximum(rows.amax(dim=1).numpy(), -rows.amin(dim=1).numpy())
    floor = np.fmin(np.partition(peaks, -k)[-k], math.inf)  # NaN becomes infinite
    kept = np.flatnonzero(~(peaks < floor))  # and is below no floor
    scores = rows.index_select(0, torch.from_numpy(kept)).abs_().numpy()
    row, column = np.divmod(np.flatnonzero(~(scores < floor)), width)
    candidates = np.concatenate([kept[row] * width + column, np.arange(rows.numel(), len(array))])
    return candidates[_select(array[candidates], k)]


def _select(array: np.ndarray, k: int) -> np.ndarray:
    scores = np.fmin(np.abs(array), math.inf)  # NaN becomes infinite
    cutoff = np.partition(scores, -k)[-k]
    above = np.flatnonzero(scores > cutoff)
    return np.concatenate([above, np.flatnonzero(scores == cutoff)[: k - len(above)]])
