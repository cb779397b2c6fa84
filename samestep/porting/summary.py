"""Describes a port's step, for reports."""

from __future__ import annotations

from typing import NamedTuple

from samestep.porting.captured import Captured
from samestep.quirks.findings import Finding, Site, distinct


class Summary(NamedTuple):
    """What a port's step is made of."""

    rewrites: list[str]
    branches: list[Site]
    troubles: list[Finding]
    gap: float
    written: set[str]  # the slots that it changes
    is_checked: bool  # whether each step reads back a flag that says if the original would raise


def summary(optimizer: Captured) -> Summary:
    """Describe the step that a port took last, or would take first."""
    program, pipeline = optimizer._program, optimizer._pipeline  # noqa: SLF001
    troubles = distinct(finding for _, finding in program.troubles())
    branches = sorted(program.capture.branches)
    return Summary(
        program.rewrites,
        branches,
        troubles,
        pipeline.gap,
        program.written,
        program.check is not None,
    )
