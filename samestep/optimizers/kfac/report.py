"""What K-FAC does with each of a model's layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from samestep.optimizers.kfac.curvature import Curvature
from samestep.optimizers.kfac.selection import Block, Skipped


@dataclass(frozen=True)
class LayerReport:
    """One module that has parameters of its own.

    Attributes:
        name: its path in the model.
        kind: the name of its class.
        reason: why it is skipped, or None if it is preconditioned.
        sides: those of its factors A and G.
        workers: the ranks that hold its decomposition.
        bytes: what this rank keeps for it.
        dropped: how many estimates of its factors were not finite, on all ranks together.
        failed: how often it kept its old decomposition, because the new one failed.
    """

    name: str
    kind: str
    reason: str | None = None
    sides: tuple[int, int] | None = None
    workers: tuple[int, ...] = ()
    bytes: int = 0
    dropped: int = 0
    failed: int = 0

    @property
    def preconditioned(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class KFACReport:
    """Every layer, in the model's order. Print it for a table.

    Attributes:
        layers: each layer, by its path.
        unchanged_steps: the steps that left all gradients alone, because some were not finite.
    """

    layers: dict[str, LayerReport]
    unchanged_steps: int

    @property
    def bytes(self) -> int:
        """What this rank keeps for all layers."""
        return sum(layer.bytes for layer in self.layers.values())

    def __str__(self) -> str:
        header = ("layer", "class", "A", "G", "bytes here", "status")
        rows = [header, *map(_cells, self.layers.values())]
        widths = [max(len(row[column]) for row in rows) for column in range(len(header) - 1)]
        lines = ["  ".join([*map("{:{}{}}".format, row, "<<>>>", widths), row[-1]]) for row in rows]
        used = sum(layer.preconditioned for layer in self.layers.values())
        lines.append(f"{used} of {len(self.layers)} layers preconditioned, in {self.bytes:,} bytes")
        if self.unchanged_steps:
            lines.append(f"{self.unchanged_steps} step(s) had gradients that were not finite")
        return "\n".join(lines)


def describe(
    verdicts: Sequence[Block | Skipped],
    curvature: Curvature,
    dropped: Sequence[int],
    failed: Sequence[int],
) -> dict[str, LayerReport]:
    """Each verdict, with the figures of those layers that are preconditioned."""
    numbers = {block: number for number, block in enumerate(curvature.blocks)}
    layers = {}
    for verdict in verdicts:
        if isinstance(verdict, Skipped):
            layers[verdict.name] = LayerReport(verdict.name, verdict.kind, verdict.reason)
            continue
        number = numbers[verdict]
        layers[verdict.name] = LayerReport(
            verdict.name,
            type(verdict.layer.module).__name__,
            sides=verdict.sides,
            workers=curvature.workers[number],
            bytes=sum(4 * math.prod(t.shape) for t in curvature.tensors(number).values()),
            dropped=dropped[number],
            failed=failed[number],
        )
    return layers


def _cells(layer: LayerReport) -> tuple[str, ...]:
    name = layer.name or "(model)"
    if layer.sides is None:
        return name, layer.kind, "", "", "", f"skipped: {layer.reason}"
    first, last = layer.workers[0], layer.workers[-1]
    status = "preconditioned"
    if len(layer.workers) > 2 and len(layer.workers) == last - first + 1:
        status += f" on ranks {first}-{last}"
    elif layer.workers != (0,):
        status += f" on rank{'s' * (first != last)} {','.join(map(str, layer.workers))}"
    if layer.dropped or layer.failed:
        status += f"; {layer.dropped} estimate(s) dropped, {layer.failed} decomposition(s) failed"
    return name, layer.kind, *map(str, layer.sides), f"{layer.bytes:,}", status
