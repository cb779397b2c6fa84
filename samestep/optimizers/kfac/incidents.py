"""Counts, on the device, what went wrong in a run, and tells the user on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from samestep._errors import NumericalWarning
from samestep.state.slots import Slot
from samestep.utils.callers import warn


class Incidents:
    """Running totals, which are shared slots and the same on every rank.

    They are the "dropped" estimates and "failed" decompositions of each layer, and the steps
    whose gradients were left "unchanged".
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._told = {"dropped": [0] * len(names), "failed": [0] * len(names), "unchanged": [0]}

    def slots(self) -> list[Slot]:
        return [Slot(kind, (len(told),), torch.int32) for kind, told in self._told.items()]

    def counts_in(self, shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {kind: shared[kind] for kind in self._told}

    def announce(self, **counts: Tensor) -> None:
        """Warn of whatever is new in `counts`, which have been brought to the host."""
        before, self._told = self._told, {kind: total.tolist() for kind, total in counts.items()}
        if self._told == before:
            return

        def layers(kind: str) -> str:
            pairs = zip(self._names, before[kind], self._told[kind], strict=True)
            names = [repr(name) for name, old, new in pairs if new > old]
            return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)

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
        if self._told["unchanged"] > before["unchanged"]:
            _warn("Gradients were not finite, before or after K-FAC, so it left them as they were.")

    @property
    def told(self) -> dict[str, list[int]]:
        """The totals when they were last announced."""
        return self._told


def _warn(message: str) -> None:
    warn(message, NumericalWarning)
