"""How one backend fared in a comparison."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from samestep.compat_tests.checking.report import finding_as_json
from samestep.quirks.findings import Finding

Status = Literal["reference", "agrees", "differs", "lowers", "findings", "failed", "unavailable"]

_FLOOR = 0.01  # keeps rounding noise around zero from counting as a difference


@dataclass(frozen=True)
class Difference:
    """The first tensor whose gap passed the tolerance. Steps count from 1."""

    step: int
    tensor: str
    gap: float


@dataclass
class BackendOutcome:
    """One row of a comparison.

    Attributes:
        is_reference: later backends were compared with this one.
        gaps: for each step, the largest `gap` of any tensor.
        mends: the names of those that the backend used.
    """

    backend: str
    status: Status
    evidence: str = "not-run"
    is_reference: bool = False
    gaps: list[float] = field(default_factory=list)
    first_difference: Difference | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    mends: list[str] = field(default_factory=list)

    def add_step(
        self, ours: Mapping[str, Tensor], reference: Mapping[str, Tensor], tolerance: float
    ) -> None:
        """Compare the next step's tensors, which come in the order that a step computes them."""
        gaps = {name: gap(ours.get(name), reference.get(name)) for name in {**reference, **ours}}
        self.gaps.append(max(gaps.values()))
        for name, size in gaps.items():
            if size > tolerance and self.first_difference is None:
                self.first_difference = Difference(len(self.gaps), name, size)

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"findings": list(map(finding_as_json, self.findings))}


def gap(ours: Tensor | None, reference: Tensor | None) -> float:
    """max |ours − reference| / (max |reference| + 0.01), or infinity where that makes no sense."""
    if ours is None or reference is None or ours.shape != reference.shape:
        return math.inf
    ours, reference = ours.double(), reference.double()
    finite = reference.isfinite()
    if not torch.allclose(ours[~finite], reference[~finite], equal_nan=True):
        return math.inf
    if not finite.any():
        return 0.0
    size = (ours - reference)[finite].abs().max() / (reference[finite].abs().max() + _FLOOR)
    return size.item() if size.isfinite() else math.inf
