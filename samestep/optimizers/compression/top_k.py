"""The exact top k by magnitude, with ties going to the lower index on every backend."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor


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
    array, rows = values.numpy(), min(len(values) // (16 * k), 32)
    if rows < 4 or len(values) < 8192:
        return _select(array, k)
    # Fold it into columns. k of them peak at `floor` or more, so no smaller entry can be chosen.
    width = len(values) // rows
    grid = values[: rows * width].view(rows, width)
    peaks = torch.maximum(grid.amax(dim=0), grid.amin(dim=0).neg_()).numpy()
    floor = np.partition(peaks, -k)[-k]
    columns = np.flatnonzero(~(peaks < floor))  # written so that NaN stays in
    row, place = np.divmod(
        np.flatnonzero(~(np.abs(grid.numpy().take(columns, axis=1)) < floor)), len(columns)
    )
    candidates = np.concatenate([row * width + columns[place], np.arange(rows * width, len(array))])
    chosen: np.ndarray = candidates[_select(array[candidates], k)]
    return chosen


def _select(array: np.ndarray, k: int) -> np.ndarray:
    scores = np.fmin(np.abs(array), math.inf)  # NaN becomes infinite
    cutoff = np.partition(scores, -k)[-k]
    above = np.flatnonzero(scores > cutoff)
    return np.concatenate([above, np.flatnonzero(scores == cutoff)[: k - len(above)]])
