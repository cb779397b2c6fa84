"""Symmetric matrices: forming them, and sending them, at about half the cost of general ones."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

_STRIP = 96  # narrower strips save arithmetic, and lose more than that in the BLAS


def second_moment(pieces: Iterable[Tensor], *, with_ones: bool, in_strips: bool) -> Tensor:
    """XᵀX, exactly symmetric, where the rows of X come in `pieces`.

    Args:
        pieces: matrices with the same number of columns.
        with_ones: as if X had a last column of ones.
        in_strips: multiply only what lies on or above the diagonal.
    """
    strips: list[Tensor] = []
    sums, count = [], 0
    for rows in pieces:
        width = rows.shape[1]
        strip = max(_STRIP, width // 8) if in_strips else width
        for index, start in enumerate(range(0, width, strip)):
            left, right = rows[:, start : start + strip].T, rows[:, start:]
            if index < len(strips):
                strips[index].addmm_(left, right)
            else:
                strips.append(left @ right)
        if with_ones:
            sums.append(rows.sum(dim=0))
            count += len(rows)
    upper = torch.cat([F.pad(part, (width - part.shape[1], 0)) for part in strips])
    if with_ones:
        last = torch.cat([sum(sums[1:], sums[0]), upper.new_full((1,), count)])
        upper = torch.cat([F.pad(upper, (0, 0, 0, 1)), last[:, None]], dim=1)
    return _mirror(upper)


def identity_like(matrix: Tensor) -> Tensor:
    """The identity, from operations that every backend has."""
    indices = torch.arange(len(matrix), dtype=torch.int32, device=matrix.device)
    return (indices[:, None] == indices).to(matrix.dtype)


def triangle_size(side: int) -> int:
    """The length of `pack`'s result."""
    return side * (side + 1) // 2


def pack(matrix: Tensor) -> Tensor:
    """One triangle of a symmetric matrix, as a vector.

    The triangles of the two diagonal blocks fold into one square. That needs no table of
    indices, which would be larger than the matrix.
    """
    half = len(matrix) // 2
    first, second = slice(0, half), slice(half, 2 * half)
    parts = [matrix[-1]] if len(matrix) % 2 else []
    if half:
        folded = matrix[first, first].tril() + matrix[second, second].triu(1)
        parts += [folded, matrix[first, second], matrix[second, second].diagonal()]
    return torch.cat([part.reshape(-1) for part in parts])


def unpack(packed: Tensor, side: int) -> Tensor:
    """Undo `pack`."""
    if side == 1:
        return packed.view(1, 1)
    half = side // 2
    last, folded, corner, diagonal = packed.split([side % 2 * side, half**2, half**2, half])
    folded = folded.view(half, half)
    second = folded.triu(1) + identity_like(folded) * diagonal
    upper = torch.cat([torch.cat([folded.T, corner.view(half, half)], 1), F.pad(second, (half, 0))])
    if side % 2:
        upper = torch.cat([F.pad(upper, (0, 0, 0, 1)), last[:, None]], dim=1)
    return _mirror(upper)


def _mirror(upper: Tensor) -> Tensor:
    indices = torch.arange(len(upper), dtype=torch.int32, device=upper.device)
    return torch.where(indices[:, None] <= indices, upper, upper.T)
