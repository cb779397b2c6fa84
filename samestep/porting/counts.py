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
    """The parameters' step counts at one moment. Seeing which were edited since needs no sync."""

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
        return [(count, mark(count) if isinstance(count, Tensor) else 0) for count in counts]


def rewound(optimizer: Optimizer, pipeline: Pipeline, indices: Sequence[int]) -> list[int]:
    """The parameters whose count is 0, though a slot that a first step makes is in use."""
    backend, machine, table = optimizer.step_config.backend, pipeline.machine, pipeline.table

    def is_zero(value: object) -> bool:
        return not (backend.to_host(value).any() if isinstance(value, Tensor) else value)

    in_use = {}
    for index in indices:
        key = phase_key(Owner("param", index))
        state = optimizer.state.get(pipeline.ctor.params[index], {})
        layouts, names = machine.layouts.get(key.owner, ()), table.names.get(key.owner, {})
        if len(layouts) == 2 and STEP.name in state and is_zero(state[STEP.name]):
            if key in names and not is_zero(state.get(names[key])):
                continue
            first = machine.slots_in(key.owner, layouts[0]).values()
            later = (name for slot, name in names.items() if slot not in first)
            in_use[index] = not all(is_zero(state.get(name)) for name in later)
    flags = list(in_use.values())
    if flags and optimizer.state_store.division is not None:  # one rank's shard may be all zeros
        with uncounted(backend):
            total = backend.all_reduce(backend.tensor(flags, dtype=torch.int32), name="counts")
        flags = backend.to_host(total).tolist()
    return [index for index, flag in zip(in_use, flags, strict=True) if flag]
