"""The exact top k by magnitude, with ties going to the lower index on every backend."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

_ROW_WIDTHS = (128, 32)  # wide rows are quicker to scan, but more of their entries are kept


def top_k(values: Tensor, k: int, eager: bool) -> Tensor:
    """The indices of the `k` largest entries of a flat tensor. NaN counts as infinite."""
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
    earliness = size - torch.arange(size, dtype=dtype, device=values.device)
    keys = (scores >= cutoff).to(dtype) * earliness + (scores > cutoff).to(dtype) * size
    return keys.topk(k).indices


def _narrow_then_select(values: Tensor, k: int) -> np.ndarray:
    """Cut into rows. The top k entries lie in those that reach the k-th highest of their peaks."""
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
