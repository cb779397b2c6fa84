"""`CheckReport`, the result of `samestep.check`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from samestep.quirks.findings import Finding


@dataclass(repr=False)
class CheckReport:
    """What a check found. It is true if there are no findings.

    Attributes:
        evidence: what the verdict rests on: "emulated", "vendor-cpu", "lowered" or "hardware".
        notes: what the check had to adapt, or could not judge.
        replay_gap: how far the weights end from where they should if every step replays the
            first, as a share of how far they should have moved. None if that was not tried.
        cured_by_port: whether `samestep.port` makes it pass. None if it passes as it is, or is
            not a class that could be ported.
    """

    target: str
    backend: str
    evidence: str
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    replay_gap: float | None = None
    cured_by_port: bool | None = None

    def __bool__(self) -> bool:
        return not self.findings

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.findings), *self.notes, *self.advice, self.verdict])

    @property
    def advice(self) -> list[str]:
        """Whether to port it, in words."""
        if self.cured_by_port is None:
            return []
        if self.cured_by_port:
            return [f"`ss.port({self.target})` cures this, with no change to its code."]
        return [f"`ss.port({self.target})` does not cure this. `samestep port` says why."]

    @property
    def verdict(self) -> str:
        """The outcome, in one line."""
        count = len(self.findings)
        outcome = "passes" if self else f"has {count} finding{'s' * (count > 1)}"
        return f"{self.target} {outcome} on {self.backend} (evidence: {self.evidence})."

    def as_json(self) -> dict[str, Any]:
        return report_as_json(self) | {"passed": bool(self)}


def report_as_json(report: Any) -> dict[str, Any]:
    """A report's fields for JSON, where each of its `findings` has its line of code too."""
    return asdict(report) | {"findings": [asdict(f) | {"code": f.code} for f in report.findings]}
