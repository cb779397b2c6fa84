"""Runs work that needs whole tensors, such as an orthogonalization, on one rank for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from samestep.distributed.buckets import BUCKET_BYTES
from samestep.distributed.collectives import all_to_all
from samestep.distributed.transport import as_bytes
from samestep.engine.sharding.tensors import GatherOnUse, ShardWrapper
from samestep.state.flat_sharding import joined

#: One parameter's tensors. Each is a `GatherOnUse`, or is whole and equal on all ranks.
Bundle = Sequence[Tensor]


def rounds(sizes: Sequence[int], ranks: int) -> Iterator[list[list[int]]]:
    """Each rank's items, a round at a time: about equal bytes, and one large item or a bucket."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        if min(loads) >= BUCKET_BYTES or (min(loads) and _would_pass(loads, sizes[item])):
            yield hands
            hands, loads = [[] for _ in range(ranks)], [0] * ranks
        rank = loads.index(min(loads))
        hands[rank].append(item)
        loads[rank] += sizes[item]
    if any(hands):
        yield hands


def _would_pass(loads: Sequence[int], size: int) -> bool:
    return min(loads) + size > max(*loads, BUCKET_BYTES)


def to_owners(splitter: ShardWrapper, hands: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Give each rank the tensors of its hand whole, and return this rank's."""
    group, mine = splitter.group, hands[splitter.group.rank]
    parts = [[splitter.part(it) for it in hand if isinstance(it, GatherOnUse)] for hand in hands]
    sent = [sum(map(_bytes, hand)) for hand in parts]
    flat = torch.cat([as_bytes(part) for hand in parts for part in hand])
    rows = all_to_all(group, flat, sent, [sent[group.rank]] * len(hands), "to owners").wait()
    widths = [_bytes(part) for part in parts[group.rank]]
    columns = iter(rows.view(len(hands), sent[group.rank]).split(widths, dim=1) if widths else ())

    def assembled(like: Tensor) -> Tensor:
        # A copy of its own, since bytes at any offset cannot be viewed as floats.
        column = next(columns).clone(memory_format=torch.contiguous_format)
        return joined(column.view(-1).view(like.dtype), like.shape)

    return [assembled(it) if isinstance(it, GatherOnUse) else it for it in mine]


def from_owners(
    splitter: ShardWrapper, hands: Sequence[Sequence[Tensor]], values: Sequence[Tensor]
) -> None:
    """Fill every hand's tensors on every rank. This rank has the `values` for its own hand."""
    group, ranks = splitter.group, len(hands)
    held = [
        [splitter.part(it) if isinstance(it, GatherOnUse) else it for it in hand] for hand in hands
    ]
    received = [sum(map(_bytes, hand)) for hand in held]
    cut: Callable[[Tensor], Tensor] = splitter.division.rows
    rows = [
        as_bytes(cut(value) if isinstance(it, GatherOnUse) else value.reshape(1, -1)).expand(
            ranks, -1
        )
        for it, value in zip(hands[group.rank], values, strict=True)
    ]
    empty = torch.empty(0, dtype=torch.uint8, device=group.device)
    flat = torch.cat(rows, dim=1).view(-1) if rows else empty
    flat = all_to_all(group, flat, [received[group.rank]] * ranks, received, "from owners").wait()
    targets = [target for hand in held for target in hand]
    for target, piece in zip(targets, flat.split(list(map(_bytes, targets))), strict=True):
        as_bytes(target.view(-1)).copy_(piece)


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
