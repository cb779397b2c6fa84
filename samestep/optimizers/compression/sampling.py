"""Chooses k distinct entries of a parameter by chance, passing over pruned ones."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Choice(NamedTuple):
    """k distinct indices. Those that are not `real` only pad the payload to its fixed size."""

    indices: Tensor
    real: Tensor


class ElementSampler:
    """The entries of one parameter that may be chosen, `k` at a time."""

    def __init__(self, param: Tensor, mask: Tensor | None, k: int) -> None:
        self._size, self._k = param.numel(), k
        self._places = torch.arange(k, device=param.device)
        self._order: Tensor | None = None  # the live entries' indices, then the pruned ones'
        if mask is None:
            self._live = torch.full((), self._size, dtype=torch.int64, device=param.device)
            self._whole_blocks = torch.full_like(self._live, self._size // k)
            return
        alive = mask.reshape(-1)
        seen, everyone = alive.long().cumsum(0), torch.arange(self._size, device=param.device)
        self._live = seen[self._size - 1]
        self._whole_blocks = (alive & (seen % k == 0)).long().sum()  # XLA would divide in floats
        places = torch.where(alive, seen - 1, self._live + everyone - seen)
        self._order = torch.zeros_like(everyone).scatter(0, places, everyone)

    def block_start(self, draw: Tensor) -> Tensor:
        """Where a block starts among the live entries. A short last block counts too."""
        blocks = self._whole_blocks + (self._live % self._k > 0).long()
        return draw % _at_least_one(blocks) * self._k

    def block(self, start: Tensor) -> Choice:
        """The block at `start`, or one for each of a column of starts."""
        places = start + self._places
        return Choice(self._indices(places % self._size), places < self._live)

    def scattered(self, draws: Tensor) -> Choice:
        """Entries that are each equally likely, from k + 1 draws and in O(k) work.

        One comes from each of k near-equal stretches, and all are turned by a random offset.
        """
        extra = self._live % self._k
        widths = self._whole_blocks + (self._places < extra).long()
        starts = self._places * self._whole_blocks + torch.minimum(self._places, extra)
        live = _at_least_one(self._live)
        places = (starts + draws[: self._k] % _at_least_one(widths) + draws[self._k] % live) % live
        return Choice(self._indices(torch.where(widths > 0, places, self._places)), widths > 0)

    def _indices(self, places: Tensor) -> Tensor:
        if self._order is None:
            return places
        return self._order.index_select(0, places.reshape(-1)).view(places.shape)


def _at_least_one(count: Tensor) -> Tensor:
    return count + (count == 0).long()
