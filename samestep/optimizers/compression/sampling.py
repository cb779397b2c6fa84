"""Samples k distinct elements of a parameter at random, skipping pruned ("not live") ones.

The RNG is counter-based, equal on every backend and independent of torch's. It uses only int64
`+`, `*` and `%`: the wafer has no shifts, and XLA divides in floats.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_PRIME = 2**31 - 1  # so that a product of two residues fits in int64


class Choice(NamedTuple):
    """k distinct indices. Those that are not `real` only pad the payload to its fixed size."""

    indices: Tensor
    real: Tensor


class ElementSampler:
    """The elements of one parameter that may be chosen, `k` at a time."""

    def __init__(self, param: Tensor, mask: Tensor | None, k: int) -> None:
        self._size, self._k = param.numel(), k
        self._offsets = torch.arange(k, device=param.device)
        self._order: Tensor | None = None  # the live elements' indices, then the pruned ones'
        if mask is None:
            self._live = torch.full((), self._size, dtype=torch.int64, device=param.device)
            self._whole_blocks = torch.full_like(self._live, self._size // k)
            return
        alive = mask.reshape(-1)
        seen, indices = alive.long().cumsum(0), torch.arange(self._size, device=param.device)
        self._live = seen[self._size - 1]
        self._whole_blocks = (alive & (seen % k == 0)).long().sum()  # XLA would divide in floats
        positions = torch.where(alive, seen - 1, self._live + indices - seen)
        self._order = torch.zeros_like(indices).scatter(0, positions, indices)

    def block_start(self, drawn: Tensor) -> Tensor:
        """Where a block starts among the live elements. A short last block counts too."""
        blocks = self._whole_blocks + (self._live % self._k > 0).long()
        return drawn % _at_least_one(blocks) * self._k

    def block(self, start: Tensor) -> Choice:
        """The block at `start`, or one for each of a column of starts."""
        positions = start + self._offsets
        return Choice(self._indices(positions % self._size), positions < self._live)

    def scattered(self, draws: Tensor) -> Choice:
        """Elements that are each equally likely, from k + 1 draws and in O(k) work.

        One comes from each of k near-equal stretches, and all are rotated by a random offset.
        """
        extra = self._live % self._k
        widths = self._whole_blocks + (self._offsets < extra).long()
        starts = self._offsets * self._whole_blocks + torch.minimum(self._offsets, extra)
        live = _at_least_one(self._live)
        picks = starts + draws[: self._k] % _at_least_one(widths)
        positions = (picks + draws[self._k] % live) % live
        return Choice(self._indices(torch.where(widths > 0, positions, self._offsets)), widths > 0)

    def _indices(self, positions: Tensor) -> Tensor:
        if self._order is None:
            return positions
        return self._order.index_select(0, positions.reshape(-1)).view(positions.shape)


def _at_least_one(count: Tensor) -> Tensor:
    return count + (count == 0).long()


def draw(
    seed: int, rank: Tensor, steps: Sequence[Tensor], param_indices: Sequence[int], count: int
) -> Tensor:
    """`count` random integers below 2**62 for each parameter, from its step and its index."""
    origins = [
        step.long() + _salt(seed, index) for step, index in zip(steps, param_indices, strict=True)
    ]
    keys = _mix(_mix(torch.stack(origins)) + rank.long())
    counters = torch.arange(2 * count, device=keys.device)
    # Two residues make one draw: one alone, modulo a size in the millions, favours small results.
    high, low = _mix(keys[:, None] + counters).view(-1, count, 2).unbind(dim=2)
    return high * _PRIME + low


def _salt(seed: int, index: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest(), "big") % _PRIME


def _mix(x: Tensor) -> Tensor:
    # The fifth power permutes the residues, since 5 does not divide _PRIME - 1.
    for offset in (1_779_033_703, 1_013_904_242):
        x = (x + offset) % _PRIME
        square = x * x % _PRIME
        x = square * square % _PRIME * x % _PRIME
    return x
