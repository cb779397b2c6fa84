"""What K-FAC tells the user: a report on each layer, and warnings of numerical incidents."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from samestep._errors import NumericalWarning, abbreviate
from samestep.optimizers.kfac.curvature import Curvature
from samestep.optimizers.kfac.selection import Block, Skipped
from samestep.state.slots import Slot
from samestep.utils.callers import warn


@dataclass(frozen=True)
class LayerReport:
    """One module that has parameters of its own.

    Attributes:
        name: its path in the model.
        kind: the name of its class.
        reason: why it is skipped, or None if it is preconditioned.
        sides: the sizes of its square factors A and G.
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
    verdicts: Sequence[Block | Skipped], curvature: Curvature, incidents: Mapping[str, list[int]]
) -> KFACReport:
    """Each verdict, with the figures of those layers that are preconditioned."""
    indices = {block: index for index, block in enumerate(curvature.blocks)}
    layers = {}
    for verdict in verdicts:
        if isinstance(verdict, Skipped):
            layers[verdict.name] = LayerReport(verdict.name, verdict.class_name, verdict.reason)
            continue
        index = indices[verdict]
        layers[verdict.name] = LayerReport(
            verdict.name,
            type(verdict.layer.module).__name__,
            sides=verdict.sides,
            workers=curvature.workers[index],
            bytes=sum(4 * math.prod(t.shape) for t in curvature.tensors(index).values()),
            dropped=incidents["dropped"][index],
            failed=incidents["failed"][index],
        )
    return KFACReport(layers, incidents["unchanged"][0])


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


class Incidents:
    """Counts what went wrong, in shared slots that are equal on every rank, and warns of it.

    The counts are each layer's "dropped" estimates and "failed" decompositions, and the steps
    that left gradients "unchanged". `announced` has them as they were last brought to the host.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.announced = {"dropped": [0] * len(names), "failed": [0] * len(names), "unchanged": [0]}

    def slots(self) -> list[Slot]:
        return [Slot(kind, (len(totals),), torch.int32) for kind, totals in self.announced.items()]

    def counts_in(self, shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {kind: shared[kind] for kind in self.announced}

    def announce(self, **counts: Tensor) -> None:
        """Warn of whatever is new in `counts`, which have been brought to the host."""
        before, self.announced = self.announced, {kind: n.tolist() for kind, n in counts.items()}
        if self.announced == before:
            return

        def layers(kind: str) -> str:
            pairs = zip(self._names, before[kind], self.announced[kind], strict=True)
            return abbreviate((repr(name) for name, old, new in pairs if new > old), 3)

        if names := layers("dropped"):
            _warn(
                f"A batch overflowed in layer {names}. K-FAC dropped its estimates there, and "
                "keeps the last good factors."
            )
        if names := layers("failed"):
            _warn(
                f"K-FAC could not decompose the factors of layer {names}, and keeps the last "
                "good decomposition. If this repeats, raise the damping."
            )
        if self.announced["unchanged"] > before["unchanged"]:
            _warn("Gradients were not finite, before or after K-FAC, so it left them as they were.")


_warn = partial(warn, category=NumericalWarning)
