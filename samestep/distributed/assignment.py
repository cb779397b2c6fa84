"""Divides items of work among the ranks, and shares each rank's results with the others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from samestep.distributed.buckets import send
from samestep.distributed.collectives import Group, Pending

Shapes = Sequence[tuple[int, ...]]


class Assignment:
    """A division of work among the ranks of a group. All tensors are float32.

    Attributes:
        mine: the items that this rank works on.
    """

    mine: list[int]

    def take(self, items: Sequence[Tensor]) -> list[Tensor]:
        """Select, from one tensor for each item, those of `mine`."""
        raise NotImplementedError

    def share(self, results: Sequence[Tensor], shapes: Shapes, name: str) -> list[Tensor]:
        """Every item's result, in `shapes`, given this rank's results for `mine`."""
        raise NotImplementedError


class ByOwner(Assignment):
    """Each item has an owner, which alone works on it and broadcasts the result."""

    def __init__(self, group: Group, owners: Sequence[int]) -> None:
        self._group, self._owners = group, owners
        self.mine = [item for item, owner in enumerate(owners) if owner == group.rank]

    def take(self, items: Sequence[Tensor]) -> list[Tensor]:
        return [items[item] for item in self.mine]

    def share(self, results: Sequence[Tensor], shapes: Shapes, name: str) -> list[Tensor]:
        group = self._group
        if group.world_size == 1:
            return list(results)
        known = dict(zip(self.mine, results, strict=True))
        blank = torch.empty((), dtype=torch.float32, device=group.device)
        items = [known.get(item, blank.expand(shape)) for item, shape in enumerate(shapes)]

        def start(flat: Tensor, owner: int, label: str) -> Pending:
            return group.broadcast_async(flat, owner, name=label)

        return send(items, start, name, self._owners)


class InLockstep(Assignment):
    """For ranks that must all run one graph, into which the rank can enter only as a tensor.

    Items of one shape are dealt in rounds: each rank selects its own, all do the same
    arithmetic, and the results are gathered. An item that is alone in its round is every
    rank's, and is never sent.
    """

    def __init__(
        self, group: Group, shapes: Sequence[Hashable], upload: Callable[[list[bool]], Tensor]
    ) -> None:
        self._group, self._rounds = group, rounds(shapes, group.world_size)
        self._is_rank = upload([rank == group.rank for rank in range(group.world_size)])
        self.mine = [item_of(group.rank, items) for items in self._rounds]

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
        to_send = [(items, result) for items, result in pairs if len(items) > 1]
        gathered = send(
            [result for _, result in to_send],
            lambda flat, _, label: self._group.all_gather_async(flat, name=label),
            name,
        )
        for (items, _), by_rank in zip(to_send, gathered, strict=True):
            known |= {item: by_rank[rank] for rank, item in enumerate(items)}
        return [known[item].reshape(shape) for item, shape in enumerate(shapes)]


def rounds(shapes: Sequence[Hashable], ranks: int) -> list[list[int]]:
    """For ranks that must all run one graph: up to `ranks` items of one shape at a time."""
    alike: dict[Hashable, list[int]] = {}
    for item, shape in enumerate(shapes):
        alike.setdefault(shape, []).append(item)
    return sorted(
        items[start : start + ranks]
        for items in alike.values()
        for start in range(0, len(items), ranks)
    )


def item_of(rank: int, items: Sequence[int]) -> int:
    """What `rank` works on in a round. A rank that is left over repeats the first item."""
    return items[rank if rank < len(items) else 0]
