"""What to run, and what came of it. Both travel between processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from samestep.quirks.findings import Finding

Reduction = Literal["mean", "sum", "unchecked"]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class ScriptJob:
    """A command line for `python`, and where to run it.

    Attributes:
        argv: the script or module, and then its arguments.
        reduction: how the loss combines a batch's examples, if the user has said.
        accumulation_steps: the batches for each update, which a wafer must be told.
    """

    argv: tuple[str, ...]
    backend: str
    is_module: bool = False
    ranks: int = 1
    reduction: Reduction | None = None
    accumulation_steps: int = 1


@dataclass
class Probe:
    """What the audit compares, after one backward pass or update.

    Attributes:
        loss: what `backward()` was called on, if that was one number.
        tensors: each one's norm, followed by its `fold`, by name.
    """

    event: Literal["backward", "update"]
    loss: float | None
    tensors: dict[str, list[float]]


@dataclass
class Rehearsal:
    """What a one-rank run of the script did, up to each optimizer's first update.

    Attributes:
        seed: of the global RNGs, until the script sets its own.
        own_group: the script starts its own process group, so nothing else was recorded.
        loops: the loops over a loader that it trained on, by the order in which they began.
        optimizers: those that made an update, by the order in which they were built.
        shapes: of each random draw and each batch norm's input, after the operation's name.
        folders: those that it made.
    """

    seed: int
    own_group: bool = False
    loops: set[int] = field(default_factory=set)
    optimizers: set[int] = field(default_factory=set)
    shapes: list[tuple[str, Shape]] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)


@dataclass
class ScriptResult:
    """How a script ended.

    Attributes:
        status: as for `subprocess`, so a signal's is negative. It is 1 if there are findings.
        updates: the calls of an optimizer's `step`.
        error: the exception that the script did not catch.
        lowered: for each loop that was lowered, its line and how much state it carries.
        stopped_at: where the script first needed a value, on a backend that computes none.
    """

    status: int
    device: str | None = None
    evidence: str = "not-run"
    updates: int = 0
    findings: list[Finding] = field(default_factory=list)
    error: str | None = None
    lowered: list[dict[str, str | int]] = field(default_factory=list)
    stopped_at: str | None = None
