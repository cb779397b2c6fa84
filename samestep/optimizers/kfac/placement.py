"""Assigns K-FAC's layers to ranks, after Pauloski et al., "KAISA" (2021). It uses no tensors.

The ranks form a grid. A layer belongs to one column, whose members, its gradient workers,
hold its decomposition. Each of them hands the preconditioned gradient along its row.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from samestep.distributed.assignment import item_of, rounds

COST_EXPONENTS = {"compute": 3, "memory": 2}


class CommMethod(enum.Enum):
    """How many ranks precondition each layer: all of them, one, or a fraction."""

    COMM_OPT = "comm-opt"
    MEM_OPT = "mem-opt"
    HYBRID_OPT = "hybrid-opt"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        choices = ", ".join(repr(method.value) for method in cls)
        raise ValueError(f"comm_method must be a CommMethod or one of {choices}, not {value!r}.")


@dataclass(frozen=True)
class Grid:
    """`ranks` ranks, laid out row by row in columns of `workers`."""

    ranks: int
    workers: int

    @classmethod
    def of(cls, method: CommMethod, fraction: float, ranks: int) -> Grid:
        """The grid of a strategy. Only hybrid-opt looks at `fraction`."""
        if method is not CommMethod.HYBRID_OPT:
            return cls(ranks, ranks if method is CommMethod.COMM_OPT else 1)
        workers = max(1.0, fraction * ranks)
        if not math.isclose(workers, round(workers), rel_tol=1e-6) or ranks % round(workers):
            fits = ", ".join(f"{n / ranks:.7g}" for n in range(1, ranks + 1) if ranks % n == 0)
            raise ValueError(
                f"grad_worker_fraction={fraction:g} gives each layer {workers:g} of the {ranks} "
                f"ranks, which does not divide them. Use one of {fits}."
            )
        return cls(ranks, round(workers))

    @property
    def width(self) -> int:
        return self.ranks // self.workers

    @property
    def columns(self) -> list[range]:
        return [range(first, self.ranks, self.width) for first in range(self.width)]

    @property
    def rows(self) -> list[range]:
        return [range(first, first + self.width) for first in range(0, self.ranks, self.width)]


class LayerPlacement(NamedTuple):
    """A layer's column, and the ranks in it that decompose A and G."""

    column: int
    owners: tuple[int, int]


def assign(
    sides: Sequence[tuple[int, int]], grid: Grid, strategy: str, split_factors: bool
) -> list[LayerPlacement]:
    """Place layers with these sides of (A, G): costliest first, each where the load is least."""
    costs = [[side ** COST_EXPONENTS[strategy] for side in pair] for pair in sides]
    load, columns, placements = [0] * grid.ranks, grid.columns, {}
    for layer in sorted(range(len(sides)), key=lambda layer: -sum(costs[layer])):
        column = min(columns, key=lambda ranks: sum(load[rank] for rank in ranks))
        owners = [min(column, key=load.__getitem__)] * 2
        for factor in (0, 1) if costs[layer][0] > costs[layer][1] else (1, 0):
            if split_factors:
                owners[factor] = min(column, key=load.__getitem__)
            load[owners[factor]] += costs[layer][factor]
        placements[layer] = LayerPlacement(column[0], (owners[0], owners[1]))
    return [placements[layer] for layer in range(len(sides))]


def workers_in_lockstep(sides: Sequence[tuple[int, int]], grid: Grid) -> list[tuple[int, ...]]:
    """The ranks that hold each layer's decomposition, when layers are dealt in `rounds`."""
    workers: list[list[int]] = [[] for _ in sides]
    for layers in rounds(sides, grid.width):
        for rank in range(grid.ranks):
            workers[item_of(rank % grid.width, layers)].append(rank)
    return list(map(tuple, workers))
