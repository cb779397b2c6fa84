"""Reads the elements that a rank sends, and zeroes them in its error-feedback memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from samestep.engine.rules.sparse_grads import FlatIndex


def take(memories: Sequence[Tensor], indices: Tensor, clear: Tensor | None, eager: bool) -> Tensor:
    """Return the first memory's elements by row-major index, and zero them in all `memories`.

    With `clear`, an element is zeroed only where `clear` is True.
    """
    flat = FlatIndex(memories[0], indices) if eager else _TracedFlatIndex(memories[0], indices)
    taken = flat.read(memories[0])
    zeros = torch.zeros_like(taken)
    for memory in memories:
        if clear is None:
            flat.write(memory, zeros)
        else:
            old = taken if memory is memories[0] else flat.read(memory)
            flat.write(memory, torch.where(clear, zeros, old))
    return taken


class _TracedFlatIndex(FlatIndex):
    """A tracer follows only writes to whole tensors."""

    def read(self, tensor: Tensor) -> Tensor:
        return tensor.ravel().gather(0, self.indices)  # XLA aborts on index_select after topk

    def write(self, tensor: Tensor, values: Tensor) -> None:
        tensor.copy_(tensor.ravel().scatter(0, self.indices, values).view(tensor.shape))
