"""Notices a count that was set back to 0 from outside, while the rest of the state stayed.

A port takes a count of 0 for the original's empty state, so such a parameter needs a phase slot.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from samestep.distributed.fingerprints import uncounted
from samestep.engine.config import reads_without_sync
from samestep.engine.optimizer import Optimizer
from samestep.porting.capture.layouts import phase_key
from samestep.porting.ir.graph import Owner
from samestep.porting.lowering.pipeline import Pipeline
from samestep.state.slots import STEP
from samestep.utils.torch_internals import version_of


class Counts:
    """The parameters' counts at one moment. Seeing which were touched since stalls no device."""

    def __init__(self, optimizer: Optimizer, params: Sequence[Tensor]) -> None:
        self._params = params
        self._held = self._now(optimizer)

    def touched(self, optimizer: Optimizer) -> list[int]:
        pairs = enumerate(zip(self._held, self._now(optimizer), strict=True))
        return [n for n, (old, new) in pairs if old[0] is not new[0] or old[1] != new[1]]

    def _now(self, optimizer: Optimizer) -> list[tuple[object, float]]:
        # A value also shows an edit through `.data`.
        mark = Tensor.item if reads_without_sync(optimizer.step_config.backend) else version_of
        counts = (optimizer.state.get(param, {}).get(STEP.name) for param in self._params)
        return [(it, mark(it) if isinstance(it, Tensor) else 0) for it in counts]


def rewound(optimizer: Optimizer, pipeline: Pipeline, places: Sequence[int]) -> list[int]:
    """Those whose count is 0, though a slot that the original's first step makes is in use."""
    backend, machine, table = optimizer.step_config.backend, pipeline.machine, pipeline.table

    def is_zero(value: object) -> bool:
        return not (backend.to_host(value).any() if isinstance(value, Tensor) else value)

    in_use = {}
    for place in places:
        key = phase_key(Owner("param", place))
        state = optimizer.state.get(pipeline.recipe.params[place], {})
        layouts, names = machine.layouts.get(key.owner, ()), table.names.get(key.owner, {})
        if len(layouts) == 2 and STEP.name in state and is_zero(state[STEP.name]):
            if key in names and not is_zero(state.get(names[key])):
                continue
            first = machine.slots_in(key.owner, layouts[0]).values()
            later = (name for it, name in names.items() if it not in first)
            in_use[place] = not all(is_zero(state.get(name)) for name in later)
    flags = list(in_use.values())
    if flags and optimizer.state_store.division is not None:  # one rank's part may be all zeros
        with uncounted(backend):
            total = backend.all_reduce(backend.tensor(flags, dtype=torch.int32), name="counts")
        flags = backend.to_host(total).tolist()
    return [place for place, flag in zip(in_use, flags, strict=True) if flag]
