"""Bit packing for sign votes: element 8i + j is bit j of byte i, least significant first."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.backends.base import Backend


class Bits:
    """Packs and counts bits on one backend, for one step."""

    def __init__(self, backend: Backend) -> None:
        self._eager = backend.capabilities.eager  # then numpy is several times quicker on a CPU
        # Multiplying and masking work on devices where shifts do not.
        self._bit_values = backend.tensor([1 << bit for bit in range(8)], torch.uint8)

    def pack(self, flags: Tensor) -> Tensor:
        """The bytes for a bool tensor, padded with zeros."""
        if self._eager and flags.is_cpu:
            return torch.from_numpy(np.packbits(flags.numpy(), bitorder="little"))
        bits = F.pad(flags.reshape(-1).to(torch.uint8), (0, -flags.numel() % 8))
        return (bits.view(-1, 8) * self._bit_values).sum(dim=1, dtype=torch.uint8)

    def count_ones(self, rows: Tensor) -> Tensor:
        """For each bit of a row of bytes, the number of rows in which it is set."""
        counts = torch.zeros(rows.shape[1], 8, dtype=torch.int16, device=rows.device)
        for rank in range(len(rows)):
            counts += self._unpack(rows[rank][:, None])
        return counts.view(-1)

    def _unpack(self, column: Tensor) -> Tensor:
        if self._eager and column.is_cpu:
            return torch.from_numpy(np.unpackbits(column.numpy(), bitorder="little")).view(-1, 8)
        return (column & self._bit_values) != 0
