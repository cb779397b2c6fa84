"""Knows which tensors a wafer would carry: those of optimizers, and of the called model."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from samestep.backends.strict.trace import StepTrace
from samestep.backends.strict.tracer import Tracer
from samestep.quirks import host_reads, trace_once
from samestep.utils.callers import calling_site


@contextlib.contextmanager
def watching_models(
    tracer: Tracer, trace: StepTrace, models: Collection[nn.Module], optimizers: Iterable[Any]
) -> Iterator[None]:
    """Add to the block's trace each update that a wafer would lose."""
    if not (models and trace.replayed):  # with nothing prepared, there is no telling
        yield
        return
    carried: list[Tensor] = []
    called: list[nn.Module] = []

    def hear(model: nn.Module, part: nn.Module) -> None:
        if not called:
            called.append(part if part in models else model)
            carried.extend([*called[0].parameters(), *called[0].buffers()])
        elif part in models and part is not called[0]:
            trace.findings.append(trace_once.second_model(calling_site()))

    with trace_once.hearing_calls(models, hear):
        yield
    carried += host_reads.carried_by((), optimizers)
    carried += [tensor.grad for tensor in carried if tensor.is_leaf and tensor.grad is not None]
    safe = {tracer.origin_of(tensor).serial for tensor in carried}
    trace.findings += [
        trace_once.lost_update(site)
        for serial, site in trace.updated.items()
        if serial not in safe and not trace.overwritten[serial]
    ]
