"""Does what a wafer does: records the first step, and repeats it without running its Python."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samestep.backends.strict import StrictBackend
from samestep.backends.strict.placement import memory_of
from samestep.compat_tests.checking.jobs import CheckedJob
from samestep.utils.trees import map_tensors, tensors_in


def replay_first_step(job: CheckedJob, backend: StrictBackend) -> None:
    """Train on all of the job's batches. Each operation writes where it wrote the first time."""
    tracer = backend.inspector.tracer
    calls: list[tuple[Any, Any, Any, list[Tensor]]] = []
    inputs: list[Tensor] = []

    def held(tensor: Tensor) -> Tensor:
        # An alias keeps the shape that the tensor has now. The host's values stay as they are now.
        return tensor.clone() if tracer.placement.is_on_host(tensor) else tensor.detach()

    def listen(op: Any, args: Any, kwargs: Any, result: Any) -> None:
        outputs = [tensor.detach() for tensor in tensors_in(result)]
        if op is torch.ops.aten.lift_fresh.default:
            calls.append((torch.clone, [args[0].clone()], {}, outputs))
        elif torch.Tag.inplace_view not in op.tags:
            calls.append((op, map_tensors(held, args), map_tensors(held, kwargs), outputs))

    tracer.listener = listen
    job.after_step.append(lambda batch, results: inputs.extend(tensors_in(batch)))
    with backend.inspector.findings():
        job.train(steps=1)
    tracer.listener = None

    with torch.no_grad():
        for batch in job.batches[1:]:
            for place, value in zip(inputs, tensors_in(batch), strict=True):
                place.copy_(value)
            for op, args, kwargs, outputs in calls:
                for place, value in zip(outputs, tensors_in(op(*args, **kwargs)), strict=True):
                    if memory_of(place) is not memory_of(value):
                        place.copy_(value)
