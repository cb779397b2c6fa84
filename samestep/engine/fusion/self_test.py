"""Compares a new kernel with its function on dummy data, before it may touch a weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from samestep.engine.fusion.source import LANES
from samestep.engine.fusion.tensor_table import CHUNK
from samestep.engine.fusion.tracing import Signature

_LENGTHS = (LANES + 3, CHUNK + 50, 1)
_GAP = 16  # entries around each tensor, in which a stray write shows
_DRAWS = 5

Run = Callable[[list[list[Tensor]], list[Tensor]], tuple[list[Tensor], object]]


def agrees(run: Run, signature: Signature, shared: Sequence[Tensor], coarsest: torch.dtype) -> bool:
    """Rounding may tip a sign or a comparison, so only an entry that is always wrong counts."""
    rounding = 8 * torch.finfo(coarsest).eps
    suspect = torch.tensor(True, device="cpu")
    for seed in range(_DRAWS):
        ours, theirs = _outcomes(run, signature, shared, torch.Generator().manual_seed(seed))
        if ours.shape != theirs.shape:
            return False
        close = torch.isclose(ours, theirs, 1e-4 + rounding, 1e-5 + rounding, equal_nan=True)
        if not (suspect := suspect & ~close).any():
            return True
    return False


def _outcomes(
    run: Run, signature: Signature, shared: Sequence[Tensor], random: torch.Generator
) -> list[Tensor]:
    """All that the kernel leaves behind, and all that the function does."""
    operands = list(zip(signature.vectors, signature.dtypes, strict=False))
    size = sum(_LENGTHS) + _GAP * (len(_LENGTHS) + 1)
    ours = [
        _dummy(size, dtype, place < 2, random).to(signature.device)
        for place, (_, dtype) in enumerate(operands)
    ]
    theirs, scalars = [it.clone() for it in ours], [_like(it, random) for it in shared]

    def columns(buffers: list[Tensor]) -> list[list[Tensor]]:
        starts = [_GAP * (n + 1) + sum(_LENGTHS[:n]) for n in range(len(_LENGTHS))]
        return [
            [it[a : a + n] if vector else it[a] for a, n in zip(starts, _LENGTHS, strict=True)]
            for it, (vector, _) in zip(buffers, operands, strict=True)
        ]

    ours += run(columns(ours), scalars)[0]
    results = [signature.function(*it, *scalars) for it in zip(*columns(theirs), strict=True)]
    theirs += [it.reshape(1) for it in results if it is not None]
    return [torch.cat([it.cpu().double() for it in outcome]) for outcome in (ours, theirs)]


def _dummy(size: int, dtype: torch.dtype, signed: bool, random: torch.Generator) -> Tensor:
    """State is positive, for its roots. Some is as small as a remainder."""
    first, second = torch.rand(2, size, generator=random, dtype=torch.float32, device="cpu")
    if not dtype.is_floating_point:
        return first < 0.75 if dtype == torch.bool else (1 + 20 * first).to(dtype)
    values = 4 * first - 2 if signed else (0.1 + 0.8 * first) / torch.where(second < 0.25, 2**12, 1)
    return values.to(dtype)


def _like(scalar: Tensor, random: torch.Generator) -> Tensor:
    """A rate of 0 or a skipped step would hide any fault, so only its sign is kept."""
    if not scalar.is_floating_point():
        return torch.ones_like(scalar) if scalar.dtype == torch.bool else scalar
    size = 0.25 + 0.5 * float(torch.rand((), generator=random, device="cpu"))
    return torch.where(scalar < 0, -size, size).to(scalar.dtype)
