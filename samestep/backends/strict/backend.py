"""Runs each step eagerly while recording it, and raises for whatever would not port."""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from samestep._errors import SamestepWarning, UsageError
from samestep.backends.base import Capabilities, P, R
from samestep.backends.inspector import Inspector
from samestep.backends.replay.body import ReplayedBody, marked_step, unwatched
from samestep.backends.replay.gradients import is_in_a_window
from samestep.backends.strict.body import StrictBody, StrictServices
from samestep.backends.strict.history import History
from samestep.backends.strict.reading import ReadChecker
from samestep.backends.strict.snapshot import watching_models, watching_optimizers
from samestep.backends.strict.trace import StepTrace
from samestep.backends.strict.tracer import Tracer
from samestep.backends.torch_native import CPUBackend
from samestep.data import Batches, LoaderSource, Split
from samestep.loop.bodies import LoopBody, current_body
from samestep.loop.dropout.rows import cloned
from samestep.quirks import wafer
from samestep.quirks.findings import CEREBRAS, VENDORS, XLA, Finding, PortabilityError, distinct
from samestep.quirks.mends import Mender, suspended
from samestep.utils.callers import NOWHERE, calling_site
from samestep.utils.trees import map_tensors, tensors_in


class StrictInspector(Inspector):
    """Counts the graphs that XLA would compile.

    Attributes:
        tracer: what records the steps.
        notes: the forms of operators that passed without a vendor's confirmation.
        steps: how many have run.
    """

    def __init__(self) -> None:
        self.tracer = Tracer()
        self.notes: list[str] = []
        self._graphs: set[int] = set()
        self.steps = self._host_reads = 0
        self._collected: list[Finding] | None = None

    def graph_counts(self) -> dict[str, int]:
        return {"compilations": len(self._graphs), "transfers to the host": self._host_reads}

    @contextlib.contextmanager
    def findings(self) -> Iterator[list[Finding]]:
        findings: list[Finding] = []
        self._collected = findings
        try:
            yield findings
        finally:
            self._collected = None
            findings[:] = distinct(findings)

    def add(self, trace: StepTrace) -> None:
        """Count a step."""
        self.steps += 1
        self._graphs.add(trace.xla_graph)
        self._host_reads += trace.host_reads

    def warn_of_untried(self, vendors: Sequence[str]) -> None:
        """Once for each form."""
        for vendor in vendors:
            for subject, site in self.tracer.operators.unconfirmed[vendor].items():
                note = f"strict cannot vouch for {subject}: it was never tried on a vendor."
                if note not in self.notes:
                    self.notes.append(note)
                    message = f"{note} Confirm it with `samestep compare`."
                    warnings.warn_explicit(message, SamestepWarning, *site)

    @property
    def is_gathering(self) -> bool:
        return self._collected is not None

    def report(self, findings: list[Finding]) -> None:
        """Raise `findings`, unless they are being gathered."""
        if self._collected is not None:
            self._collected += findings
        elif findings:
            raise PortabilityError(findings)


class StrictBackend(CPUBackend):
    """The CPU, with only what the vendors have in common.

    A step that breaks a rule runs to its end, and then raises a `PortabilityError`.

    Args:
        vendors: whose rules to apply, of "xla" and "cerebras".
    """

    name = "strict"
    evidence = "emulated"
    capabilities = Capabilities(eager=False, retrace=False, decompositions=False, float64=False)
    inspector: StrictInspector

    def __init__(self, *, timeout: float | None = None, vendors: Sequence[str] = VENDORS) -> None:
        self._vendors = (vendors,) if isinstance(vendors, str) else tuple(vendors)
        if not self._vendors or not set(self._vendors) <= set(VENDORS):
            raise UsageError(f"vendors must be one or both of {VENDORS}, not {vendors!r}.")
        super().__init__(timeout=timeout)
        if CEREBRAS not in self._vendors:
            self.capabilities = Capabilities(eager=False, float64=False)
        self.inspector = StrictInspector()
        self._tracer = self.inspector.tracer
        self._ours: weakref.WeakSet[Any] = weakref.WeakSet()
        self._loops: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._carried = WeakIdKeyDictionary()
        self._run: wafer.ReplayedLoop | None = None
        self._reads: ReadChecker | None = None
        self._warned: set[str] = set()
        self._last_run_site = NOWHERE
        self._cut_short: Finding | None = None
        self._host_calls: list[Callable[[], None]] = []
        self._mender = Mender(*self._vendors)
        self._mender.report = self._report_mend
        self.mends_used = self._mender.used

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled optimizer takes its backend along, but not what that has recorded.
        return functools.partial(type(self), timeout=self.timeout, vendors=self._vendors), ()

    def scalars(self, values: Sequence[float], dtype: torch.dtype) -> list[Tensor]:
        with self._tracer.paused():
            return super().scalars(values, dtype)

    def initializing(self) -> contextlib.AbstractContextManager[object]:
        return self._tracer.paused()

    def step(self, function: Callable[P, R]) -> Callable[P, R]:
        history = History()

        @functools.wraps(function)
        def run_step(*args: P.args, **kwargs: P.kwargs) -> R:
            # Outside a loop, or nested in another step, it has no iterations to miss.
            run = self._run if self._tracer.trace is None else None
            run = run or wafer.ReplayedLoop()
            self._report(run.untraced(function))
            with marked_step(self, function, (args, kwargs)) as results:
                with (
                    run.stepping(function, self._ours),
                    self._watching(history, (args, kwargs), replayed=True),
                    self.mending(),
                ):
                    result = function(*args, **kwargs)
                is_whole = self._tracer.trace is None
                results.append(self._reads.returned(result) if self._reads and is_whole else result)
            return cast(R, results[0])

        return run_step

    def mending(self) -> contextlib.AbstractContextManager[object]:
        return self._mender.active()

    def loop_body(self, length: Callable[[], int | None]) -> LoopBody:
        services = StrictServices(
            self._tracer,
            functools.partial(self._recording, carries=True),
            self.inspector.add,
            self._report,
            self._refusals,
            self._carried,
        )
        is_wafer = CEREBRAS in self._vendors and self.world_size == 1
        return StrictBody(services, self.mending, self._modules, self._ours, length, is_wafer)

    def batches(
        self,
        make_loader: LoaderSource,
        steps: int | None = None,
        *,
        sharded: bool = False,
        split: Split | None = None,
    ) -> Batches:
        batches = super().batches(make_loader, steps, sharded=sharded, split=split)
        return batches.through(functools.partial(self._as_one_run, whole=batches))

    def on_host(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        body = current_body(self)
        if isinstance(body, ReplayedBody) and not (body.is_marked or body.is_paused):
            body.on_host(functools.partial(function, *args, **kwargs))
            return
        with unwatched(self):
            self._on_host(function, args, kwargs)

    def when_state_is_readable(self, callback: Callable[[], None]) -> None:
        body = current_body(self)
        if isinstance(body, ReplayedBody) and not body.is_paused:
            body.before_state_is_read()
        self._report_lost_weights()
        self.on_host(callback)

    def _on_host(self, function: Callable[..., object], args: Any, kwargs: Any) -> None:
        send, findings = super().on_host, self._refusals((args, kwargs))

        def call() -> None:
            checker, self._reads = self._reads, None  # a checkpoint may be written here
            try:
                send(function, *args, **kwargs)
            finally:
                self._reads = checker if self._run else None

        if self._tracer.trace is None:
            self._report(findings)
            call()
        else:
            self._tracer.trace.findings += findings
            self._host_calls.append(call)

    def _refusals(self, values: object) -> list[Finding]:
        if self._reads is None:
            return []
        with self._tracer.paused():
            carried = wafer.carried_by(self._modules, self._ours)
            return distinct(self._reads.judge(values, carried))

    def _report_mend(self, finding: Finding) -> None:
        body = current_body(self)
        if self._tracer.trace is None and isinstance(body, ReplayedBody):  # a read has ended it
            body.refuse(finding)
        self._tracer.report(finding)

    def _warn_once(self, finding: Finding) -> None:
        """For what only a wafer refuses, in programs that may never be meant for one."""
        if self._applies(finding) and finding.reason not in self._warned:
            self._warned.add(finding.reason)
            message = f"{finding.reason} {finding.fix} For XLA's rules alone, pass vendors=['xla']."
            warnings.warn_explicit(message, SamestepWarning, finding.file, finding.line)

    def _report_lost_weights(self) -> None:
        """The weights are about to be used, which a wafer's last run may not have handed over."""
        finding, self._cut_short = self._cut_short, None
        if finding is not None and self.inspector.is_gathering:
            self._report([finding])
        elif finding is not None:
            self._warn_once(finding)

    def _as_one_run(self, batches: Iterator[Any], whole: Batches) -> Iterator[Any]:
        self._report_lost_weights()
        run = self._run = wafer.ReplayedLoop()
        earlier_steps = self.inspector.steps
        site = self._last_run_site = calling_site()
        checker = ReadChecker(self._tracer) if CEREBRAS in self._vendors else None
        try:
            for batch in batches:
                self._report(run.reshaped(batch, site))
                batch = map_tensors(cloned, batch)  # a transfer would end any sharing too
                self._reads = checker
                if checker is not None:
                    checker.begin_iteration(batch)
                yield batch
                if self._run is not run:  # a loop that was merely left early never gets here
                    self._run = run
                    self._report([wafer.nested_run(self._last_run_site)])
                self._report(run.end_iteration())
        except GeneratorExit:
            has_run = self.world_size == 1 and self.inspector.steps > earlier_steps
            if has_run and operator.length_hint(whole, 1):  # the batches that are left
                self._cut_short = wafer.cut_short(site)
            raise
        finally:
            if self._run is run:
                self._run = self._reads = None

    def _report(self, findings: list[Finding]) -> None:
        self.inspector.report(list(filter(self._applies, findings)))

    @contextlib.contextmanager
    def _watching(self, history: History, inputs: object, *, replayed: bool) -> Iterator[None]:
        if self._tracer.trace is not None:  # nested in another step
            yield
            return
        shapes = [(tensor.shape, tensor.dtype) for tensor in tensors_in(inputs)]
        trace = StepTrace(shapes, self._run, replayed)
        with self._recording(trace, inputs, carries=replayed, calls_host=False):
            yield
        self.inspector.add(trace)
        self._report(distinct(trace.findings + history.add(trace)))
        self._call_host()

    @contextlib.contextmanager
    def _recording(
        self, trace: StepTrace, inputs: object, *, carries: bool, calls_host: bool = True
    ) -> Iterator[None]:
        self._host_calls.clear()
        tracer, modules = self._tracer, self._modules if carries else ()
        with (
            watching_models(tracer, trace, modules, self._others_carried()),
            watching_optimizers(tracer, self._ours),
            tracer.recording(trace, list(tensors_in(inputs))),
        ):
            yield
        self.inspector.warn_of_untried(self._vendors)
        if calls_host:
            self._call_host()

    def _others_carried(self) -> Iterator[Tensor]:
        yield from wafer.carried_by((), self._ours)
        yield from self._carried.keys()

    def _call_host(self) -> None:
        while self._host_calls:
            self._host_calls.pop(0)()

    def _applies(self, finding: Finding) -> bool:
        # A wafer is one rank, so it never meets the operations that serve an exchange.
        if self.world_size > 1 and finding.kind in ("operation", "host-tensor"):
            return XLA in finding.vendors and XLA in self._vendors
        return any(vendor in self._vendors for vendor in finding.vendors)

    def around_collective(self) -> contextlib.AbstractContextManager[None]:
        return self._tracer.paused()

    def move_model(self, model: nn.Module) -> None:
        super().move_model(model)
        self._modules.update(model.modules())
        for tensor in (*model.parameters(), *model.buffers()):  # a loop's body may have made it
            self._tracer.placement.put_on_device(tensor)
            self._tracer.mark_as_old(tensor)

    def adopt(self, optimizer: Any) -> None:
        super().adopt(optimizer)
        self._ours.add(optimizer)

    def run_update(self, optimizer: Any, update: Callable[[], None]) -> None:
        if self._run is not None:
            self._run.updated = True
        body = current_body(self)
        if isinstance(body, ReplayedBody) and not body.is_paused:
            body.update(optimizer, update)
            return
        if self._tracer.trace is None and is_in_a_window(optimizer):
            self._report([wafer.unmarked_update(calling_site())])
        elif self._tracer.trace is None:
            self._warn_once(wafer.unmarked_update(calling_site()))
        # Outside a step, XLA runs the update as a graph, and no wafer replays it.
        history = self._loops.setdefault(optimizer, History())
        with self._watching(history, (), replayed=False), suspended():
            update()

    def after_step(self, callback: Callable[[], None]) -> None:
        with self._tracer.paused():
            callback()

    def trace_id(self) -> object:
        return self._run
