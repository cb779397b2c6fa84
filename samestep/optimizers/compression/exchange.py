"""Sends a step's payloads in a few buckets, never one collective a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.distributed.buckets import into_buckets, join, split_like
from samestep.distributed.collectives import Group
from samestep.state.slots import working_dtype


@dataclass(frozen=True)
class Message:
    """A flat tensor of the same size on every rank.

    It comes back as a row for each rank, or with `mean` as their mean in working precision.
    """

    payload: Tensor
    mean: bool = False


def exchange(group: Group, messages: Sequence[Message], name: str) -> list[Tensor]:
    """What each of `messages` comes back as."""
    ranks = group.world_size

    def is_summed(message: Message) -> bool:
        # A sum must travel as float32, so up to four ranks gathering halves is less.
        return message.mean and not (message.payload.dtype == torch.float16 and ranks <= 4)

    buckets = into_buckets(
        enumerate(messages),
        size=lambda entry: entry[1].payload.numel() * entry[1].payload.element_size(),
        kind=lambda entry: (entry[1].payload.dtype, is_summed(entry[1])),
    )
    started = []
    for number, bucket in enumerate(buckets):
        flat, label = join([message.payload for _, message in bucket]), f"{name}, bucket {number}"
        if is_summed(bucket[0][1]):
            started.append(group.all_reduce_async(_widened(flat), "mean", name=label))
        else:
            started.append(group.all_gather_async(flat, name=label))

    replies: dict[int, Tensor] = {}
    for bucket, pending in zip(buckets, started, strict=True):
        parts = pending.wait().split([len(message.payload) for _, message in bucket], dim=-1)
        for (place, message), part in zip(bucket, parts, strict=True):
            gathered_for_mean = message.mean and not is_summed(message)
            replies[place] = _widened(part).sum(dim=0) / ranks if gathered_for_mean else part
    return [replies[place] for place in range(len(messages))]


class Canvas:
    """Zeros on which the ranks' sparse entries are added up, one cohort after another."""

    def __init__(self, reuse: bool) -> None:
        self._reuse = reuse
        self._last: tuple[Tensor, Tensor] | None = None  # the tensor, and where it is not zero

    def add_up(
        self, values: Tensor, indices: Tensor, like: Sequence[Tensor], divisor: int
    ) -> list[Tensor]:
        """Dense tensors, good until the next call, from each rank's row of entries.

        `indices` run through `like`, joined.
        """
        values, indices = _widened(values) / divisor, indices.long()
        size = sum(tensor.numel() for tensor in like)
        total = self._zeros(size, values)
        # A rank at a time: its indices are distinct, so even a GPU adds in one order everywhere.
        for rank in range(len(values)):
            total.scatter_add_(0, indices[rank], values[rank])
        if self._reuse:
            self._last = total, indices
        return split_like(total[:size], like)

    def _zeros(self, size: int, like: Tensor) -> Tensor:
        # Wiping the few entries that were written is far quicker than filling new memory.
        if self._last is not None:
            total, written = self._last
            if len(total) >= size and (total.dtype, total.device) == (like.dtype, like.device):
                return total.index_fill_(0, written.reshape(-1), 0)
            self._last = None
            del total  # before its larger successor is made
        return like.new_zeros(size)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(working_dtype(tensor.dtype))
