"""One bit an entry: entry 8i + j is bit j of byte i, least significant first."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.backends.base import Backend


def place_values(backend: Backend) -> Tensor:
    """1, 2, 4, ..., 128. Multiplying and masking work on devices where shifts do not."""
    return backend.tensor([1 << bit for bit in range(8)], torch.uint8)


def pack(flags: Tensor, places: Tensor) -> Tensor:
    """The bytes for a bool tensor, padded with zeros."""
    bits = F.pad(flags.reshape(-1).to(torch.uint8), (0, -flags.numel() % 8))
    return (bits.view(-1, 8) * places).sum(dim=1, dtype=torch.uint8)


def count_ones(rows: Tensor, places: Tensor) -> Tensor:
    """For each bit of a row of bytes, the number of rows in which it is set."""
    counts = torch.zeros(rows.shape[1], 8, dtype=torch.int16, device=rows.device)
    for rank in range(len(rows)):
        counts += (rows[rank][:, None] & places) != 0
    return counts.view(-1)
