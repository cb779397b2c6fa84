"""What will not port, where it is in the user's code, and what to do about it."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "host-read",
    "dynamic-shape",
    "late-state",
    "replaced-state",
    "python-state",
    "python-counter",
    "recompile",
    "host-tensor",
    "operation",
    "device",
    "loop",
    "ranks",
]
XLA, CEREBRAS = "xla", "cerebras"
VENDORS = (XLA, CEREBRAS)


@dataclass(frozen=True)
class Finding:
    """One reason why a step will not port.

    Attributes:
        vendors: those that it affects, of "xla" and "cerebras".
    """

    kind: Kind
    file: str
    line: int
    reason: str
    fix: str
    vendors: tuple[str, ...] = VENDORS

    @property
    def code(self) -> str:
        """The line itself, if its file can be read."""
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        heading = f"{self.file}:{self.line}: {self.kind} ({', '.join(self.vendors)})"
        details = filter(None, [self.code, self.reason, f"Fix: {self.fix}"])
        return "\n    ".join([heading, *details])


class PortabilityError(RuntimeError):
    """A step on the strict backend broke a vendor's rules. `findings` lists every breach."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(findings)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(["This step will not port:", *map(str, self.findings)])


class ValueNeeded(SystemExit):
    """The program needs a value from a backend that only lowers. It ends here, with status 0.

    Attributes:
        file: with `line`, where it asked.
    """

    def __init__(self, file: str, line: int) -> None:
        super().__init__(file, line)
        self.code, self.file, self.line = 0, file, line

    def __str__(self) -> str:
        return (
            f"{self.file}:{self.line}: this line needs a value, and the offline tracer computes "
            "none, so the program ends here. Each loop that it reached has been lowered. The "
            "`strict` backend judges the rest."
        )

    @classmethod
    def at(cls, site: tuple[str, int]) -> ValueNeeded:
        """One to raise. It is printed now, since Python ends silently with status 0."""
        print(error := cls(*site), file=sys.stderr)
        return error


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """`findings` without repeats, by file and line."""
    return sorted(dict.fromkeys(findings), key=lambda found: (found.file, found.line))
