"""Runs work that needs whole tensors, such as an orthogonalization, on one owner rank for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from samestep.distributed.buckets import BUCKET_BYTES
from samestep.distributed.collectives import all_to_all
from samestep.distributed.transport import as_bytes
from samestep.engine.sharding.tensors import GatherOnUse, ShardWrapper
from samestep.state.flat_sharding import joined

#: For each rank, the tensors that it owns. Each is a `GatherOnUse`, or is equal on all ranks.
Assignment = Sequence[Sequence[Tensor]]


def rounds(sizes: Sequence[int], ranks: int) -> Iterator[list[list[int]]]:
    """Each rank's indices into `sizes`, round by round: about a bucket each, or one large item."""
    owned: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        least = min(loads)
        if least >= BUCKET_BYTES or (least and least + sizes[index] > max(*loads, BUCKET_BYTES)):
            yield owned
            owned, loads = [[] for _ in range(ranks)], [0] * ranks
        rank = loads.index(min(loads))
        owned[rank].append(index)
        loads[rank] += sizes[index]
    if any(owned):
        yield owned


def to_owners(wrapper: ShardWrapper, owned: Assignment) -> list[Tensor]:
    """Gather each tensor on its owner, and return those that this rank owns."""
    group, ranks = wrapper.group, len(owned)
    shards = [[wrapper.shard(t) for t in row if isinstance(t, GatherOnUse)] for row in owned]
    sent = [sum(shard.nbytes for shard in row) for row in shards]
    flat = torch.cat([as_bytes(shard) for row in shards for shard in row])
    rows = all_to_all(group, flat, sent, [sent[group.rank]] * ranks, "to owners").wait()
    widths = [shard.nbytes for shard in shards[group.rank]]
    columns = iter(rows.view(ranks, sent[group.rank]).split(widths, dim=1) if widths else ())

    def assembled(like: Tensor) -> Tensor:
        # A copy of its own, since bytes at any offset cannot be viewed as floats.
        column = next(columns).clone(memory_format=torch.contiguous_format)
        return joined(column.view(-1).view(like.dtype), like.shape)

    return [assembled(t) if isinstance(t, GatherOnUse) else t for t in owned[group.rank]]


def from_owners(wrapper: ShardWrapper, owned: Assignment, values: Sequence[Tensor]) -> None:
    """Fill every tensor on every rank from its owner. `values` are for those that this one owns."""
    group, ranks = wrapper.group, len(owned)
    held = [[wrapper.shard(t) if isinstance(t, GatherOnUse) else t for t in row] for row in owned]
    received = [sum(tensor.nbytes for tensor in row) for row in held]
    rows = []
    for tensor, value in zip(owned[group.rank], values, strict=True):
        is_sharded = isinstance(tensor, GatherOnUse)
        by_rank = wrapper.sharding.rows(value) if is_sharded else value.reshape(1, -1)
        rows.append(as_bytes(by_rank).expand(ranks, -1))
    empty = torch.empty(0, dtype=torch.uint8, device=group.device)
    flat = torch.cat(rows, dim=1).view(-1) if rows else empty
    flat = all_to_all(group, flat, [received[group.rank]] * ranks, received, "from owners").wait()
    targets = [target for row in held for target in row]
    for target, piece in zip(targets, flat.split([t.nbytes for t in targets]), strict=True):
        as_bytes(target.view(-1)).copy_(piece)
