"""`grouped_mm`: consecutive groups of rows, each times its own expert's matrix."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def grouped_mm(
    input: Tensor,
    weight: Tensor,
    offs: Tensor | None = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> Any:
    """Pads each group to whole blocks, so it multiplies fewer than twice the rows given.

    `offs` has where each group ends. Rows past the last, which torch leaves unset, become zeros.
    """
    if offs is None or bias is not None or (input.ndim, weight.ndim) != (2, 3) or not len(input):
        return NotImplemented
    count, experts, device = len(input), len(weight), input.device
    size = -(-count // experts)
    blocks = min(count, (count + experts * (size - 1)) // size)
    ends = offs.long()
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    lengths = (ends - starts + size - 1) // size  # in blocks
    block_ends = lengths.cumsum(0)
    shifts = (block_ends - lengths) * size - starts  # from a row to its place in the blocks

    owners = _group_of(torch.arange(blocks, device=device), block_ends)
    sources = torch.arange(blocks * size, device=device).view(blocks, size) - shifts[owners, None]
    padded = _take(input, sources, sources < ends[owners, None].expand_as(sources))
    products = torch.bmm(padded, weight[owners]).flatten(0, 1)

    rows = torch.arange(count, device=device)
    output = _take(products, rows + shifts[_group_of(rows, ends)], rows < ends[-1])
    return output.to(out_dtype or input.dtype)


def _group_of(positions: Tensor, ends: Tensor) -> Tensor:
    """The group of each position, or the last group for one past them all."""
    return (positions[:, None] >= ends).int().sum(1).clamp(max=len(ends) - 1)


def _take(matrix: Tensor, rows: Tensor, is_real: Tensor) -> Tensor:
    """Those rows, with zeros where they are not real. No NaN passes that way, nor back."""
    taken = matrix[rows.masked_fill(~is_real, 0)]
    return taken.masked_fill((~is_real).unsqueeze(-1).expand_as(taken), 0)
