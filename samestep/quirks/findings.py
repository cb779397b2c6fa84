"""What will not port, where it is in the user's code, and what to do about it."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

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
]
XLA, CEREBRAS = "xla", "cerebras"
VENDORS = (XLA, CEREBRAS)


class Site(NamedTuple):
    """A line of source."""

    file: str
    line: int


NOWHERE = Site("<unknown>", 0)


@dataclass(frozen=True)
class Finding:
    """One reason why a step will not port.

    Attributes:
        vendors: those that it troubles, of "xla" and "cerebras".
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


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """`findings` without repeats, by file and line."""
    return sorted(dict.fromkeys(findings), key=lambda found: (found.file, found.line))


_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARY = os.path.dirname(os.path.dirname(__file__))
_OUR_MACHINERY = ("engine", "backends", "distributed", "state")
_PLUMBING = (_TORCH, "<frozen", *(os.path.join(_LIBRARY, name, "") for name in _OUR_MACHINERY))
_STANDARD = sysconfig.get_path("stdlib") + os.sep
VENDOR_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("torch_xla", "cerebras"))


@functools.cache
def _can_be_at_fault(file: str) -> bool:
    folder, name = os.path.split(file)
    installed = "-packages" + os.sep in file
    if file.startswith(_TORCH) or (installed and any(part in file for part in VENDOR_FOLDERS)):
        return os.path.basename(folder) == "optim" and name != "optimizer.py"
    return not file.startswith(_PLUMBING) and (installed or not file.startswith(_STANDARD))


def calling_site() -> Site:
    """The caller's innermost caller that is part of a model or an optimizer, not of machinery."""
    for frame, line in traceback.walk_stack(sys._getframe(2)):  # noqa: SLF001
        if _can_be_at_fault(frame.f_code.co_filename):
            return Site(frame.f_code.co_filename, line or 0)
    return NOWHERE


def raising_site(error: BaseException) -> Site:
    """`calling_site`, for where `error` was raised."""
    frames = traceback.walk_tb(error.__traceback__)
    sites = [Site(_in_full(frame.f_code.co_filename), line) for frame, line in frames]
    return next((site for site in reversed(sites) if _can_be_at_fault(site.file)), NOWHERE)


def _in_full(file: str) -> str:
    # Cerebras rebuilds tracebacks from its IR, where files are named from an entry of sys.path.
    places = (os.path.abspath(os.path.join(folder, file)) for folder in sys.path)
    return next(filter(os.path.exists, places), file)
