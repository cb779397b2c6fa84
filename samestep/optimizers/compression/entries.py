"""Takes chosen entries out of dense tensors, and adds all ranks' entries up into dense ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from samestep.distributed.buckets import split_like
from samestep.state.slots import working_dtype


def offsets(tensors: Sequence[Tensor]) -> Iterator[int]:
    """Where each of `tensors` starts once they are joined."""
    return itertools.accumulate((tensor.numel() for tensor in tensors[:-1]), initial=0)


def take(memory: Tensor, indices: Tensor, clear: Tensor | None, eager: bool) -> Tensor:
    """Return entries of `memory` by row-major index, and zero them wherever `clear` allows."""
    flat = memory.ravel()
    values = flat.gather(0, indices)  # XLA aborts on index_select of what topk returned
    zeros = torch.zeros_like(values)
    left = zeros if clear is None else torch.where(clear, zeros, values)
    if eager and memory.is_contiguous():
        flat.scatter_(0, indices, left)
    else:
        memory.copy_(flat.scatter(0, indices, left).view(memory.shape))
    return values


class Canvas:
    """Zeros on which the ranks' sparse entries are added up, one set after another."""

    def __init__(self, reuse: bool) -> None:
        self._reuse = reuse
        self._last: tuple[Tensor, Tensor] | None = None  # the tensor, and where it is not zero

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return Canvas, (self._reuse,)  # a copy of an optimizer needs none of it

    def add_up(
        self, values: Tensor, indices: Tensor, like: Sequence[Tensor], divisor: int
    ) -> list[Tensor]:
        """Dense tensors, good until the next call, from each rank's row of entries.

        `indices` run through `like`, joined.
        """
        values, indices = values.to(working_dtype(values.dtype)) / divisor, indices.long()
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
