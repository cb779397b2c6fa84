"""Deals items out among some ranks, and hands each rank's results to the others.

K-FAC does so twice: layers are dealt along a row, and a column's factors along that column.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.distributed.buckets import into_buckets, join
from samestep.distributed.collectives import Group
from samestep.optimizers.kfac import placement

Shapes = Sequence[tuple[int, ...]]


class Assignment:
    """A division of work among the ranks of a group. All tensors are float32.

    Attributes:
        mine: the items that this rank works on.
    """

    mine: list[int]

    def take(self, items: Sequence[Tensor]) -> list[Tensor]:
        """Of a tensor for every item, those for `mine`."""
        raise NotImplementedError

    def share(self, results: Sequence[Tensor], shapes: Shapes, name: str) -> list[Tensor]:
        """From this rank's results for `mine`, the result for every item, of these shapes."""
        raise NotImplementedError


class ByOwner(Assignment):
    """Each item has an owner, which alone works on it and broadcasts the result."""

    def __init__(self, group: Group, owners: Sequence[int]) -> None:
        self._group, self._owners = group, owners
        self.mine = [item for item, owner in enumerate(owners) if owner == group.rank]

    def take(self, items: Sequence[Tensor]) -> list[Tensor]:
        return [items[item] for item in self.mine]

    def share(self, results: Sequence[Tensor], shapes: Shapes, name: str) -> list[Tensor]:
        group, sizes = self._group, list(map(math.prod, shapes))
        if group.world_size == 1:
            return list(results)
        known = dict(zip(self.mine, results, strict=True))
        buckets = into_buckets(range(len(sizes)), lambda i: 4 * sizes[i], self._owners.__getitem__)
        pending = []
        for index, bucket in enumerate(buckets):
            owner = self._owners[bucket[0]]
            if owner == group.rank:
                flat = join([known[item] for item in bucket])
            else:
                length = sum(sizes[item] for item in bucket)
                flat = torch.empty(length, dtype=torch.float32, device=group.device)
            pending.append(group.broadcast_async(flat, owner, name=f"{name}, bucket {index}"))
        for bucket, message in zip(buckets, pending, strict=True):
            known |= zip(bucket, message.wait().split([sizes[i] for i in bucket]), strict=True)
        return [known[item].view(shape) for item, shape in enumerate(shapes)]


class InLockstep(Assignment):
    """For ranks that must all run one graph, so that a rank can enter it only as data.

    Items of one shape are dealt in rounds: each rank selects its own, all do the same
    arithmetic, and the results are gathered. An item that is alone in its round is every
    rank's, and never travels.
    """

    def __init__(self, backend: Backend, group: Group, shapes: Sequence[Hashable]) -> None:
        self._group, self._rounds = group, placement.rounds(shapes, group.world_size)
        self._is_rank = backend.tensor([rank == group.rank for rank in range(group.world_size)])
        self.mine = [placement.item_of(group.rank, items) for items in self._rounds]

    def take(self, items: Sequence[Tensor]) -> list[Tensor]:
        taken = []
        for first, *others in self._rounds:
            choice = items[first]
            for rank, item in enumerate(others, start=1):
                choice = torch.where(self._is_rank[rank], items[item], choice)
            taken.append(choice)
        return taken

    def share(self, results: Sequence[Tensor], shapes: Shapes, name: str) -> list[Tensor]:
        pairs = list(zip(self._rounds, results, strict=True))
        known = {items[0]: result for items, result in pairs if len(items) == 1}
        travelling = [(items, result) for items, result in pairs if len(items) > 1]
        buckets = into_buckets(travelling, lambda pair: 4 * pair[1].numel(), lambda pair: None)
        for index, bucket in enumerate(buckets):
            flat = join([result for _, result in bucket])
            gathered = self._group.all_gather(flat, name=f"{name}, bucket {index}")
            by_round = gathered.split([result.numel() for _, result in bucket], dim=1)
            for (items, _), by_rank in zip(bucket, by_round, strict=True):
                known |= {item: by_rank[rank] for rank, item in enumerate(items)}
        return [known[item].reshape(shape) for item, shape in enumerate(shapes)]
