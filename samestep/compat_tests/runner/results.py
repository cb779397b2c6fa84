"""What a run of the suite found."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["pass", "fail", "skip", "xfail"]

BACKEND_ROW = "(backend)"


@dataclass
class CheckOutcome:
    """One test. It counts as failed until it has run.

    Attributes:
        optimizer: None for a test of the backend alone.
        message: why it did not pass, in a few lines. `details` has the traceback and output.
        lacking: the capabilities for want of which it was skipped.
        own_rule: the optimizer has no reference, so it was compared with itself on the CPU.
    """

    name: str
    check: str
    optimizer: str | None
    status: Status = "fail"
    message: str = ""
    details: str = ""
    lacking: list[str] = field(default_factory=list)
    own_rule: bool = False
    seconds: float = 0.0


@dataclass
class Results:
    """A whole run. The evidence is "not-run" if the backend never started."""

    backend: str
    ranks: int
    fused: bool
    device: str | None = None
    evidence: str = "not-run"
    versions: dict[str, str] = field(default_factory=dict)
    capabilities: dict[str, bool] = field(default_factory=dict)
    seconds: float = 0.0
    tests: list[CheckOutcome] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(test.status != "fail" for test in self.tests)

    def counts(self) -> dict[str, int]:
        """How many tests ended in each way."""
        found: Counter[str] = Counter(test.status for test in self.tests)
        return {status: found[status] for status in ("pass", "fail", "skip", "xfail")}

    def matrix(self) -> dict[str, dict[str, str]]:
        """The verdict for each optimizer and check, after those for the backend alone."""
        cells: dict[str, dict[str, list[CheckOutcome]]] = defaultdict(lambda: defaultdict(list))
        for test in self.tests:
            cells[test.optimizer or BACKEND_ROW][test.check].append(test)
        return {
            row: {check: _verdict(tests) for check, tests in sorted(cells[row].items())}
            for row in sorted(cells)
        }

    def as_json(self) -> dict[str, Any]:
        summary = {"passed": self.passed, "counts": self.counts(), "matrix": self.matrix()}
        return summary | dataclasses.asdict(self)


def _verdict(tests: Iterable[CheckOutcome]) -> str:
    found = {"self" if test.own_rule and test.status == "pass" else test.status for test in tests}
    if found == {"skip"}:
        return "skip"
    worst = next(status for status in ("fail", "xfail", "self", "pass") if status in found)
    return f"{worst}*" if "skip" in found and worst != "fail" else worst
