"""Keeps the strict backend's record of its steps, and decides what becomes of findings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from samestep.backends.inspector import Inspector
from samestep.backends.strict.trace import StepTrace
from samestep.backends.strict.tracer import Tracer
from samestep.quirks.findings import Finding, PortabilityError, distinct


class StrictInspector(Inspector):
    """Counts the graphs that XLA would compile.

    Attributes:
        tracer: what records the steps.
    """

    def __init__(self) -> None:
        self.tracer = Tracer()
        self._graphs: set[int] = set()
        self._host_reads = 0
        self._collected: list[Finding] | None = None

    def graph_counts(self) -> dict[str, int]:
        return {"compilations": len(self._graphs), "transfers to the host": self._host_reads}

    @contextlib.contextmanager
    def findings(self) -> Iterator[list[Finding]]:
        findings: list[Finding] = []
        self._collected = findings
        try:
            yield findings
        finally:
            self._collected = None
            findings[:] = distinct(findings)

    def add(self, trace: StepTrace, findings: list[Finding]) -> None:
        """Count a step. Report its `findings`."""
        self._graphs.add(trace.xla_graph)
        self._host_reads += trace.host_reads
        self.report(findings)

    def report(self, findings: list[Finding]) -> None:
        """Raise `findings`, unless they are being gathered."""
        if self._collected is not None:
            self._collected += findings
        elif findings:
            raise PortabilityError(findings)
