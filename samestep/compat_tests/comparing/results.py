"""What a run is asked for, what it answers, and what a comparison makes of that."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from samestep.compat_tests.comparing.summaries import Summaries
from samestep.quirks.findings import Finding
from samestep.scripts.job import ScriptJob

Status = Literal[
    "reference", "agrees", "differs", "undecided", "lowers", "findings", "failed", "unavailable"
]
Phase = Literal["forward", "backward", "update"]
Cause = Literal[
    "operation", "fusion", "program", "data", "initial weights", "random numbers", "collective"
]


@dataclass(frozen=True)
class RunRequest:
    """One run of the job.

    Attributes:
        job: a script, a factory's name, or None for the digits.
        folder: the comparison's own, for as long as it lasts.
        start: a folder for the weights and batches that the first run leaves to the others.
        rounding: 0 computes in float64, and any other number seeds a perturbation.
        audited: the steps, from 1, in which each call is judged.
        depth: keep the last step's activations, for modules down to this depth.
        shares_draws: False leaves random numbers to the backend.
    """

    job: ScriptJob | str | None
    backend: str
    steps: int
    folder: Path
    start: Path
    ranks: int = 1
    rounding: int | None = None
    audited: frozenset[int] = frozenset()
    depth: int | None = None
    shares_draws: bool = True


class Place(NamedTuple):
    """Where a call is made. `within` is the innermost line, if that is a library's."""

    module: str | None = None
    file: str | None = None
    line: int | None = None
    within: str | None = None


@dataclass(frozen=True)
class Culprit:
    """Where a difference begins. `error` and `allowed` are relative to the right result."""

    cause: Cause
    backend: str
    operation: str | None
    phase: Phase
    step: int
    error: float
    allowed: float
    module: str | None = None
    file: str | None = None
    line: int | None = None
    within: str | None = None

    @property
    def is_one_call(self) -> bool:
        return self.cause == "operation" and not str(self.operation).endswith(".step")


@dataclass
class RunRecord:
    """What a run did.

    Attributes:
        has_drawn: the device's random numbers were replaced.
        activations: the operation and place of each, by name.
        update_places: the same for each step's update.
        judged, unjudged: how many calls the audit passed, and the names of those that it could not.
        has_other_draws: one of the latter was random.
        repro: what `repro.save_call` gave, if the culprit is one call.
    """

    evidence: str = "not-run"
    has_numbers: bool = True
    steps: list[Summaries] = field(default_factory=list)
    error: str | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    mends: list[str] = field(default_factory=list)
    has_drawn: bool = False
    activations: dict[str, tuple[str, Place]] = field(default_factory=dict)
    update_places: list[tuple[str, Place]] = field(default_factory=list)
    judged: int = 0
    unjudged: set[str] = field(default_factory=set)
    has_other_draws: bool = False
    culprit: Culprit | None = None
    repro: Any = None


@dataclass(frozen=True)
class Difference:
    """The first tensor that is further from the reference's than allowed. Steps count from 1."""

    step: int
    tensor: str
    gap: float
    allowed: float


@dataclass
class BackendOutcome:
    """One row of a comparison.

    Attributes:
        is_reference: later backends were compared with this one.
        gaps: for each step, the largest distance of any tensor, relative to its `scale`.
        shares: for each step, the largest share that any tensor takes of its allowed distance.
        layers: the same for each module's tensors.
        margin: how many times further every tensor could have been.
        mends: the names of those that the backend used.
    """

    backend: str
    status: Status
    evidence: str = "not-run"
    is_reference: bool = False
    losses: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    layers: dict[str, list[float]] = field(default_factory=dict)
    margin: float | None = None
    first_difference: Difference | None = None
    culprit: Culprit | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    mends: list[str] = field(default_factory=list)

    @property
    def is_good(self) -> bool:
        return self.status in ("reference", "agrees", "lowers")
