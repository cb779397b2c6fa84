"""What a backend can tell of how its steps ran."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from samestep.quirks.findings import Finding


@dataclass(frozen=True)
class Lowering:
    """The inputs of one lowered step.

    Attributes:
        path: the IR itself.
        carried: the state that the step reads and hands on to the next, by names
            such as "optimizer.state.0.exp_avg" and "model.fc.weight".
        constant: the state that it only reads.
        frozen: how many host tensors it captured, which would never change again.
    """

    path: Path
    carried: frozenset[str]
    constant: frozenset[str]
    frozen: int


class Inspector:
    """A backend's view of its own graphs. With one, the suite's `graphs` column runs on it.

    A backend that computes numbers overrides `graph_counts`. One that only traces sets `lowering`.

    Attributes:
        lowering: what the last run of `batches` lowered.
    """

    lowering: Lowering | None = None

    def graph_counts(self) -> dict[str, int]:
        """Running totals: "compilations", and each kind of host read under a name of its own."""
        return {}

    @contextlib.contextmanager
    def findings(self) -> Iterator[list[Finding]]:
        """A list that gathers what the block's steps would otherwise raise as unportable."""
        yield []
