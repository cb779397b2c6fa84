"""Runs a job, and takes findings from strict, from XLA's counters or from Cerebras's IR."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from samestep._errors import SetupError
from samestep.backends.base import Backend
from samestep.backends.strict import StrictBackend
from samestep.backends.strict.history import KEEP_ON_DEVICE, PATIENCE
from samestep.backends.strict.snapshot import ValuePath, holdings, late_state, site_of
from samestep.compat_tests.checking.jobs import CheckedJob, lowers
from samestep.quirks import operations
from samestep.quirks.findings import CEREBRAS, XLA, Finding, Kind, PortabilityError, distinct
from samestep.utils.callers import Site, calling_site, raising_site

Verdict = tuple[list[Finding], list[str]]  # findings and notes

_LOWERINGS = 3  # the first may make state, so only the other two need be alike
_SEE_STRICT = "Check on strict, which lists every such line with its own fix."
_TRACER_ERRORS: list[tuple[str, Kind]] = [
    (r"nonzero|masked_select|unique|repeat_interleave", "dynamic-shape"),
    (r"_local_scalar_dense|materialize", "host-read"),
]


def can_judge(backend: Backend) -> bool:
    """Whether anything can be learned from how a step runs on `backend`."""
    return backend.inspector is not None


def judge(job: CheckedJob) -> Verdict:
    """Run `job` on a backend that `can_judge`."""
    if isinstance(job.backend, StrictBackend):
        return _by_rules(job, job.backend)
    return _by_lowering(job) if lowers(job.backend) else _by_counters(job)


def _by_rules(job: CheckedJob, backend: StrictBackend) -> Verdict:
    with backend.inspector.findings() as findings:
        job.train()
    return findings, list(backend.inspector.notes)


class _CounterWatch(TorchFunctionMode):
    """Looks at the backend's counters after every call, to learn which line moved them."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._inspector = backend.inspector
        self.findings: list[Finding] = []

    def counts(self) -> dict[str, int]:
        return self._inspector.graph_counts() if self._inspector else {}

    def __enter__(self) -> Any:
        self._seen = self.counts()
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        before, self._seen = self._seen, self.counts()
        moved = [name for name, count in self._seen.items() if count > before.get(name, 0)]
        if set(moved) - {"compilations"}:
            self.findings += _findings_for(moved, calling_site())
        return result


def _findings_for(counters: list[str], site: Site) -> list[Finding]:
    names = [name.removeprefix("aten::") for name in counters if name.startswith("aten::")]
    findings = []
    for name in (name for name in names if name not in operations.READS):
        operator = name.partition(".")[0].removesuffix("_")
        kind: Kind = "dynamic-shape" if operations.is_dynamic(operator) else "operation"
        reason = f"XLA ran `{name}` on the CPU, which stops the graph."
        fix = operations.KEEP_SHAPES if kind != "operation" else operations.remedy(operator)
        findings.append(Finding(kind, *site, reason, fix or _SEE_STRICT, (XLA,)))
    reason = "XLA stopped to run its graph, and to take a value to the host."
    return findings or [Finding("host-read", *site, reason, operations.STAY_A_TENSOR, (XLA,))]


def _by_counters(job: CheckedJob) -> Verdict:
    watch = _CounterWatch(job.backend)
    totals: list[int] = []
    job.around_step = lambda: watch
    job.after_step.append(lambda batch, results: totals.append(watch.counts()["compilations"]))
    try:
        job.train()
    except RuntimeError as error:
        return [*distinct(watch.findings), _rejection(error, XLA)], ["XLA stopped at that error."]
    findings, last = distinct(watch.findings), totals[-PATIENCE - 1 :]
    if len(set(last)) > PATIENCE:
        reason = f"XLA compiled anew in each of the last {PATIENCE} steps."
        findings.append(Finding("recompile", *job.site(), reason, _SEE_STRICT, (XLA,)))
    return findings, []


def _by_lowering(job: CheckedJob) -> Verdict:
    from samestep.backends.cerebras import foreign

    backend: Any = job.backend
    optimizer = job.optimizer
    before = holdings(optimizer, state_only=True)
    findings: list[Finding] = []
    graphs: list[Any] = []
    for _ in range(_LOWERINGS):
        try:
            with foreign.leaving_no_debris():
                job.train(steps=1)
        except PortabilityError as error:
            return distinct([*findings, *error.findings]), []
        except Exception as error:  # the vendor raises many types
            note = "Cerebras's tracer stops at its first error. The strict backend lists them all."
            return distinct([*findings, _rejection(error, CEREBRAS)]), [note]
        if not graphs:
            findings += _lost_state(job, before, backend.inspector.lowering)
        graphs.append(foreign.computation(backend.inspector.lowering))
    if graphs[-1] != graphs[-2] or (graphs[0] != graphs[1] and not findings):
        reason = "A later step lowers to another graph, but a wafer would repeat the first."
        findings.append(Finding("python-state", *job.site(), reason, KEEP_ON_DEVICE, (CEREBRAS,)))
    return distinct(findings), []


def _lost_state(job: CheckedJob, before: dict[ValuePath, Any], lowering: Any) -> list[Finding]:
    optimizer, inputs = job.optimizer, lowering.carried | lowering.constant
    known = {part for name in inputs if name.startswith("optimizer") for part in name.split(".")}
    return [
        late_state(path, site_of(optimizer, path))
        for path, value in holdings(optimizer, state_only=True).items()
        if isinstance(value, Tensor) and path not in before and path.key not in known
    ]


def _rejection(error: Exception, vendor: str) -> Finding:
    message = " ".join(str(error).split())
    if not isinstance(error, SetupError):
        message = re.sub(r"\S+\.(?:cpp|h):\d+ ?|Exception raised from.*", "", message)[:300]
    kinds = (kind for pattern, kind in _TRACER_ERRORS if re.search(pattern, message))
    reason = f"The vendor refused the step: {message}"
    return Finding(next(kinds, "operation"), *raising_site(error), reason, _SEE_STRICT, (vendor,))
