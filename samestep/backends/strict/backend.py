"""Runs each step eagerly while recording it, and raises for whatever would not port."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samestep._errors import SamestepWarning, UsageError
from samestep.backends.base import Capabilities, P, R
from samestep.backends.inspector import Inspector
from samestep.backends.strict.history import History
from samestep.backends.strict.reading import ReadChecker
from samestep.backends.strict.snapshot import watching_models, watching_optimizers
from samestep.backends.strict.trace import StepTrace
from samestep.backends.strict.tracer import Tracer
from samestep.backends.torch_native import CPUBackend
from samestep.data import Batches, LoaderSource, Split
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
    """

    def __init__(self) -> None:
        self.tracer = Tracer()
        self._graphs: set[int] = set()
        self._host_reads = 0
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

    def add(self, trace: StepTrace, findings: list[Finding]) -> None:
        """Count a step. Report its `findings`."""
        self._graphs.add(trace.xla_graph)
        self._host_reads += trace.host_reads
        self.report(findings)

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
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._run: wafer.ReplayedLoop | None = None
        self._reads: ReadChecker | None = None
        self._warned: set[str] = set()
        self._last_run_site = NOWHERE
        self._host_calls: list[Callable[[], None]] = []
        self._mender = Mender(*self._vendors)
        self._mender.report = self._tracer.report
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
            with (
                run.stepping(function, self._ours),
                self._watching(history, (args, kwargs), replayed=True),
                self._mender.active(),
            ):
                result = function(*args, **kwargs)
            is_whole_step = self._tracer.trace is None
            return self._reads.returned(result) if self._reads and is_whole_step else result

        return run_step

    def batches(
        self,
        make_loader: LoaderSource,
        steps: int | None = None,
        *,
        sharded: bool = False,
        split: Split | None = None,
    ) -> Batches:
        batches = super().batches(make_loader, steps, sharded=sharded, split=split)
        return batches.through(self._as_one_run)

    def on_host(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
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

    def to_host(self, tensor: Tensor) -> Tensor:
        if self._reads and self._tracer.trace is None and not _called_by_the_library():
            self._report(self._refusals(tensor))
            if self._reads.is_result(tensor):
                self._warn_once(wafer.early_read(calling_site()))
        return super().to_host(tensor)

    def _refusals(self, values: object) -> list[Finding]:
        if self._reads is None:
            return []
        with self._tracer.paused():
            carried = wafer.carried_by(self._models, self._ours)
            return distinct(self._reads.judge(values, carried))

    def _warn_once(self, finding: Finding) -> None:
        """For what only a wafer refuses, in programs that may never be meant for one."""
        if self._applies(finding) and finding.reason not in self._warned:
            self._warned.add(finding.reason)
            message = f"{finding.reason} {finding.fix} For XLA's rules alone, pass vendors=['xla']."
            warnings.warn_explicit(message, SamestepWarning, finding.file, finding.line)

    def _as_one_run(self, batches: Iterator[Any]) -> Iterator[Any]:
        run = self._run = wafer.ReplayedLoop()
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
        self._host_calls.clear()
        tracer, arguments = self._tracer, list(tensors_in(inputs))
        shapes = [(tensor.shape, tensor.dtype) for tensor in arguments]
        trace = StepTrace(shapes, self._run, replayed)
        with (
            watching_models(tracer, trace, self._models, self._ours),
            watching_optimizers(tracer, self._ours),
            tracer.recording(trace, arguments),
        ):
            yield
        findings = filter(self._applies, trace.findings + history.add(trace))
        self.inspector.add(trace, distinct(findings))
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
        self._models.add(model)

    def adopt(self, optimizer: Any) -> None:
        super().adopt(optimizer)
        self._ours.add(optimizer)

    def run_update(self, optimizer: Any, update: Callable[[], None]) -> None:
        if self._run is not None:
            self._run.updated = True
        if self._tracer.trace is None:
            self._warn_once(wafer.unmarked_update(calling_site()))
        # Outside `step` this is an ordinary loop, which XLA runs and no wafer replays.
        history = self._loops.setdefault(optimizer, History())
        with self._watching(history, (), replayed=False), suspended():
            update()

    def after_step(self, callback: Callable[[], None]) -> None:
        with self._tracer.paused():
            callback()

    def trace_id(self) -> object:
        return self._run


def _called_by_the_library() -> bool:
    """Whether the caller serves our own code, such as a checkpoint or the divergence check."""
    frames = traceback.walk_stack(sys._getframe(2))  # noqa: SLF001
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    caller = next(name for name in modules if name != map_tensors.__module__)
    return bool(caller.startswith("samestep.") and not caller.startswith("samestep.compat_tests"))
