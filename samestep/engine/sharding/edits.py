"""Finds an edit through `.grad.data` by the values, and tells it from a `GradScaler`'s."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.distributed.fingerprints import checksum
from samestep.state.slots import working_dtype

_SUMMING_ERROR = 1e-5


class Values(NamedTuple):
    """What is remembered of a gradient."""

    checksum: int
    sizes: list[float]  # its entries' mean and largest

    @classmethod
    def of(cls, grad: Tensor) -> Values:
        sizes = grad.detach().abs().to(working_dtype(grad.dtype))
        summary = torch.stack([sizes.mean(), sizes.max()]).tolist() if grad.numel() else []
        return cls(checksum(grad, True), summary)


def common_factor(grads: Iterable[tuple[Tensor, Values]]) -> tuple[float, float]:
    """The least and the most by which all can have been multiplied, as `unscale_` does.

    If no one factor explains them, the least is the greater.
    """
    least, most = 0.0, math.inf
    for grad, before in grads:
        kind = torch.finfo(grad.dtype)
        for old, new in zip(before.sizes, Values.of(grad).sizes, strict=True):
            if 0 < old < math.inf and math.isfinite(new):  # else the scaler skips the step
                error = new * (kind.eps + _SUMMING_ERROR) + kind.tiny
                least, most = max(least, (new - error) / old), min(most, (new + error) / old)
    return least, most
