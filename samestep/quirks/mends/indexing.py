"""Mends of indexing, and of indexed assignment."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def fill_by_mask(input: Tensor, index: Any, value: Any) -> Any:
    """`x[mask] = 0` or `x[:, mask] = 0`, without first listing the indices."""
    first = 0
    if isinstance(index, tuple) and index:
        *before, index = index
        if not all(
            part is Ellipsis or (type(part) is slice and part == slice(None)) for part in before
        ):
            return NotImplemented
        is_last = any(part is Ellipsis for part in before)
        first = input.ndim - getattr(index, "ndim", 0) if is_last else len(before)
    is_mask = isinstance(index, Tensor) and index.dtype is torch.bool
    if not (is_mask and isinstance(value, int | float)):
        return NotImplemented
    if index.shape != input.shape[first : first + index.ndim] or index.device != input.device:
        return NotImplemented
    input.masked_fill_(index.reshape(index.shape + (1,) * (input.ndim - first - index.ndim)), value)
    return None
