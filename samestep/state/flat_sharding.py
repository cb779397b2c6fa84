"""How `shard_state` cuts a tensor: its entries in row-major order, in one equal part a rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor


@dataclass(frozen=True)
class ShardRange:
    """A rank's part holds the entries from `start` to `stop` of a whole, and then padding."""

    shape: tuple[int, ...]
    start: int
    stop: int


@dataclass(frozen=True)
class FlatSharding:
    """One rank's place in that cut.

    Attributes:
        index: the rank as a tensor of shape (1,), on a device whose ranks must all run one graph.
    """

    rank: int
    ranks: int
    index: Tensor | None = field(default=None, compare=False)

    def __deepcopy__(self, memo: object) -> FlatSharding:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "With shard_state, a pickle would hold only this rank's part of the optimizer. Use "
            "`samestep.save`, or call `optimizer.state_dict()` on every rank and save that."
        )

    def length(self, entries: int) -> int:
        """The length of each rank's part."""
        return -(-entries // self.ranks)

    def shard(self, shape: Sequence[int]) -> ShardRange:
        """Which entries this rank holds."""
        entries = math.prod(shape)
        length = self.length(entries)
        start = min(self.rank * length, entries)
        return ShardRange(tuple(shape), start, min(start + length, entries))

    def rows(self, whole: Tensor) -> Tensor:
        """Every rank's part, padded with zeros. It may share memory with `whole`."""
        length = self.length(whole.numel())
        return _padded(whole.reshape(-1), self.ranks * length).view(self.ranks, length)

    def part(self, whole: Tensor) -> Tensor:
        """This rank's row of `rows`."""
        if self.index is not None and self.index.device == whole.device:
            return self.rows(whole).index_select(0, self.index).view(-1)
        shard = self.shard(whole.shape)
        return _padded(whole.reshape(-1)[shard.start : shard.stop], self.length(whole.numel()))

    def with_padding(self, part: Tensor, entries: int, value: float) -> Tensor:
        """A part of so many entries in all, with `value` in place of whatever its padding holds."""
        if entries % self.ranks == 0:
            return part
        if self.index is not None:
            places = torch.arange(len(part), device=part.device) + self.index * len(part)
            return torch.where(places < entries, part, torch.full_like(part, value))
        shard = self.shard((entries,))
        return _padded(part[: shard.stop - shard.start], len(part), value)


def joined(parts: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo `FlatSharding.rows`."""
    return parts.reshape(-1)[: math.prod(shape)].view(tuple(shape))


def _padded(flat: Tensor, length: int, value: float = 0) -> Tensor:
    spare = length - flat.numel()
    return torch.cat([flat, flat.new_full((spare,), value)]) if spare else flat
