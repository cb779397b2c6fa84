"""Random integers that are equal on every backend, and owe nothing to torch's generator.

They use only int64 `+`, `*` and `%`: the wafer has no shifts, and XLA divides in floats.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

_PRIME = 2**31 - 1  # so that a product of two residues fits in int64


def draw(
    seed: int, rank: Tensor, steps: Sequence[Tensor], numbers: Sequence[int], count: int
) -> Tensor:
    """`count` integers below 2**62 for each parameter, given by its step and its number."""
    origins = [
        step.long() + _salt(seed, number) for step, number in zip(steps, numbers, strict=True)
    ]
    keys = _mix(_mix(torch.stack(origins)) + rank.long())
    counters = torch.arange(2 * count, device=keys.device)
    # Two residues make one draw, or a remainder by millions would favour small results.
    high, low = _mix(keys[:, None] + counters).view(-1, count, 2).unbind(dim=2)
    return high * _PRIME + low


def _salt(seed: int, number: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest(), "big") % _PRIME


def _mix(x: Tensor) -> Tensor:
    # The fifth power permutes the residues, since 5 does not divide _PRIME - 1.
    for offset in (1_779_033_703, 1_013_904_242):
        x = (x + offset) % _PRIME
        square = x * x % _PRIME
        x = square * square % _PRIME * x % _PRIME
    return x
