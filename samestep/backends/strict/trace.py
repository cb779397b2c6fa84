"""`StepTrace`: the operations of one step, and the graph that XLA would make of them."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from samestep.quirks.findings import Finding
from samestep.utils.callers import Site


class Operation(NamedTuple):
    """One operation on the device. Tensors go by the serial numbers of their memory."""

    name: str
    site: Site
    form: Hashable  # its tensors' shapes, and the arguments that shape a graph
    numbers: tuple[Hashable, ...]  # Python numbers and host tensors, which XLA passes as data
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    kept: tuple[int, ...]  # those of `reads` that are older than any step
    after_read: bool  # its numbers may have come from the device
    tables: tuple[Hashable, ...]  # its host tensors that are more than a number


@dataclass
class StepTrace:
    """One step.

    Attributes:
        inputs: the shapes and dtypes of its arguments.
        run: steps with the same one would share a trace on a wafer.
        replayed: whether a wafer could run it at all.
        modified: what it changed in place.
        updated: those of them that are older than any step, with where that first happened.
        overwritten: for each older tensor, whether its first use ignored its value.
        needed: what the host or another rank took from it.
        settling: it made state, so the next step is bound to differ.
    """

    inputs: object
    run: object
    replayed: bool
    operations: list[Operation] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    modified: set[int] = field(default_factory=set)
    updated: dict[int, Site] = field(default_factory=dict)
    overwritten: dict[int, bool] = field(default_factory=dict)
    needed: set[int] = field(default_factory=set)
    host_reads: int = 0
    settling: bool = False

    def finish(self, alive: set[int]) -> None:
        """Drop what no result depends on, as vendors do, and number tensors as they appear."""
        needed, useful = alive | self.needed, []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.writes):
                needed.update(operation.reads)
                useful.append(operation)
        order: dict[int, int] = {}
        self.operations = [
            op._replace(form=(op.form, *(order.setdefault(s, len(order)) for s in op.reads)))
            for op in reversed(useful)
        ]

    @functools.cached_property
    def xla_forms(self) -> list[Hashable]:
        """Each operation as XLA's cache sees it: 0 and ±1 are built in, and equal numbers merge."""
        merged: dict[Hashable, int] = {}

        def seen(number: Hashable) -> Hashable:
            if not isinstance(number, int | float):
                return None
            rounded = float(np.float32(number))
            return str(rounded) if number in (0, 1, -1) else merged.setdefault(rounded, len(merged))

        with np.errstate(over="ignore"):
            return [(op.name, op.form, tuple(map(seen, op.numbers))) for op in self.operations]

    @functools.cached_property
    def xla_graph(self) -> int:
        """Equal for steps that XLA would compile only once."""
        return hash(tuple(self.xla_forms))
