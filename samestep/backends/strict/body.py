"""Judges the body of a loop as one step, while it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from samestep.backends.replay.body import ReplayedBody
from samestep.backends.replay.calls import TorchCall
from samestep.backends.replay.tape import TapedCall
from samestep.backends.strict.history import History
from samestep.backends.strict.trace import Operation, StepTrace
from samestep.backends.strict.tracer import Tracer
from samestep.quirks import wafer, wafer_loops
from samestep.quirks.findings import CEREBRAS, XLA, Finding, PortabilityError, distinct
from samestep.quirks.mends import suspended
from samestep.utils.callers import calling_site, warn
from samestep.utils.modes import ModeLayer
from samestep.utils.rng import GLOBAL, snapshot
from samestep.utils.trees import map_tensors, tensors_in


@dataclass(frozen=True)
class StrictServices:
    """What a body needs of the backend.

    Attributes:
        recording: records a step in a trace, whose inputs are the second argument.
        count: adds a trace to the graphs that XLA would compile.
        judge_read: what a wafer would refuse of these tensors, beside a marked step.
        carried: the tensors that a wafer carries for the library.
    """

    tracer: Tracer
    recording: Callable[[StepTrace, Any], contextlib.AbstractContextManager[object]]
    count: Callable[[StepTrace], None]
    report: Callable[[list[Finding]], None]
    judge_read: Callable[[object], list[Finding]]
    carried: WeakIdKeyDictionary


class StrictBody(ReplayedBody):
    """Runs every iteration, and reports what it finds as each ends."""

    def __init__(
        self,
        services: StrictServices,
        mending: Callable[[], contextlib.AbstractContextManager[object]],
        modules: Collection[nn.Module],
        optimizers: Collection[Any],
        length: Callable[[], int | None],
        emulates: bool,
    ) -> None:
        self._services, self._tracer = services, services.tracer
        super().__init__(mending, modules, optimizers, length, emulates)
        self._step = ModeLayer()
        self._findings: list[Finding] = []
        self._graphs, self._updates = History(), History()
        self._inner_operations: list[Operation] = []
        self._has_recorded = self._was_run = False
        self._unsent = WeakIdKeyDictionary()

    def is_on_host(self, tensor: Tensor) -> bool:
        return self._tracer.placement.is_on_host(tensor)

    def destination(self, call: TorchCall) -> str | None:
        return self._tracer.placement.asked_for(call.function, call.args, call.kwargs)

    def refuse(self, finding: Finding) -> None:
        if XLA in finding.vendors:  # which says more than the same for a wafer alone
            lesser = replace(finding, vendors=(CEREBRAS,))
            self._findings = [found for found in self._findings if found != lesser]
        self._findings.append(finding)

    def carry(self, value: Tensor) -> Tensor:
        with self._tracer.paused():
            tensor = value.clone()
        self._services.carried[tensor] = None
        return tensor

    def begin(self, batch: Any) -> Any:
        self._has_recorded = False
        return super().begin(batch)

    def end(self, *, finished: bool) -> None:
        super().end(finished=finished)
        findings, self._findings = self._findings, []
        findings = [found for found in findings if self.emulates or XLA in found.vendors]
        try:
            self._services.report(distinct(findings))
        except PortabilityError as error:
            if finished:
                raise
            warn(str(error))  # Python ignores what is raised as a loop is left

    def run_update(self, optimizer: Any, update: Callable[[], None]) -> None:
        with suspended(), self._compared():
            update()

    @contextlib.contextmanager
    def _compared(self) -> Iterator[None]:
        """The block is one call on the tape, so compare the operations inside it."""
        trace = self._tracer.trace
        before = len(trace.operations) if trace else 0
        yield
        here = calling_site()  # which for a window's update is wherever the step happens to end
        for op in trace.operations[before:] if trace else ():
            site = self.first_site if op.site == here else op.site
            self._inner_operations.append(op._replace(site=site))

    @property
    def is_paused(self) -> bool:
        return super().is_paused or self._tracer.is_paused

    def _open_step(self, batch: Any) -> None:
        self._step.enter(self._recording(batch), lowest=True)

    def _close_step(self, *, run: bool) -> None:
        self._was_run = run
        self._step.close()
        for tensor, label in self.tape.held() if run else ():
            self._tracer.mark_as_old(tensor)
            if not self.tape.is_sent(label):
                self._unsent[tensor] = None

    def _is_unsent(self, tensor: Tensor) -> bool:
        """An update or a hook of the backward pass may have made it, where no label is given."""
        is_this_steps = self._tracer.origin_of(tensor).step == self._tracer.steps
        return tensor in self._unsent or (is_this_steps and not self.is_on_host(tensor))

    @contextlib.contextmanager
    def _recording(self, batch: Any) -> Iterator[None]:
        trace, is_first = StepTrace(None, self, replayed=False), self.tape.is_recording
        self._inner_operations, before = [], snapshot(GLOBAL[1:]) if is_first else None
        with self._services.recording(trace, batch):
            yield
        self._findings += trace.findings if self._was_run else []
        if not (self._was_run and trace.operations) or self._has_recorded:
            return
        self._has_recorded = True  # what follows a refusal is not compared
        self._services.count(trace)
        self._findings += self._graphs.add(trace)
        updates = StepTrace(None, self, True, self._inner_operations, settling=trace.settling)
        changes = [] if self.is_astray else self._updates.add(updates)
        self._findings += [found for found in changes if found.kind != "recompile"]
        if is_first and snapshot(GLOBAL[1:]) != before:
            self._findings.append(wafer.frozen_draw(self.first_site))

    def _repeat(self, call: TorchCall, taped: TapedCall) -> Any:
        return self._trace(call)

    def _trace(self, call: TorchCall) -> Any:
        with self._compared() if call.name == "vmap" else contextlib.nullcontext():
            return call.run()

    def _read_in_model(self, call: TorchCall) -> Any:
        return call.run()  # which the tracer reports

    def _read_batch(self, call: TorchCall) -> Any:
        with self._tracer.paused():
            return call.run()

    def _run_on_host(self, call: TorchCall) -> Any:
        if self.is_marked:
            self._services.report(self._services.judge_read(call.tensors))
        elif not self.is_astray and any(map(self._is_unsent, call.tensors)):
            self.refuse(wafer_loops.not_sent(calling_site()))
        return call.run()

    def _call_on_host(self, call: partial[object]) -> None:
        arguments = call.args, call.keywords
        if any(map(self._is_unsent, tensors_in(arguments))):
            self.refuse(wafer_loops.not_sent(calling_site()))
        args, kwargs = map_tensors(Tensor.detach, arguments)
        call.func(*args, **kwargs)
