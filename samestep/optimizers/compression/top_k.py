"""The exact top k by magnitude, with ties going to the lower index on every backend."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

_CHUNK = 1 << 16  # entries whose temporaries stay in cache


def top_k(values: Tensor, k: int, eager: bool) -> Tensor:
    """The indices of the `k` largest entries of a flat tensor. NaN counts as infinite."""
    if k == len(values):
        return torch.arange(k, device=values.device)
    if eager and values.device.type == "cpu":
        return torch.from_numpy(_narrow_then_select(values.numpy(), k))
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


def _narrow_then_select(array: np.ndarray, k: int) -> np.ndarray:
    """A sample gives a floor that about 3k entries reach. If k do, the top k are among them."""
    stride = k // 10 // 6 * 6 + 5  # no multiple of 2 or 3, the periods of most layers
    if k < 10 or len(array) < 16 * k:
        return _select(array, k)
    sample, place = np.abs(array[::stride]), 3 * k // stride
    floor = np.partition(sample, -place)[-place]
    found = []
    for start in range(0, len(array), _CHUNK):
        too_small = np.abs(array[start : start + _CHUNK]) < floor  # which a NaN is not
        found.append((~too_small).nonzero()[0] + start)
    candidates = np.concatenate(found)
    return candidates[_select(array[candidates], k)] if len(candidates) >= k else _select(array, k)


def _select(array: np.ndarray, k: int) -> np.ndarray:
    scores = np.fmin(np.abs(array), math.inf)  # NaN becomes infinite
    cutoff = np.partition(scores, -k)[-k]
    above = np.flatnonzero(scores > cutoff)
    return np.concatenate([above, np.flatnonzero(scores == cutoff)[: k - len(above)]])
