"""Mends of indexing, and of indexed assignment."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def fill_by_mask(input: Tensor, index: Any, value: Any) -> Any:
    """`x[mask] = 0`, without first listing the indices."""
    is_mask = isinstance(index, Tensor) and index.dtype is torch.bool
    if not (is_mask and isinstance(value, int | float)):
        return NotImplemented
    if index.shape != input.shape[: index.ndim] or index.device != input.device:
        return NotImplemented
    input.masked_fill_(index.reshape(index.shape + (1,) * (input.ndim - index.ndim)), value)
    return None
