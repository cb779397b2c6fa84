"""Builds any optimizer around a small net, has a backend judge it, and replays its first step."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep._errors import SetupError, UsageError
from samestep.backends.base import Backend
from samestep.backends.registry import create_backend, get_backend
from samestep.backends.strict import StrictBackend
from samestep.backends.strict.history import KEEP_ON_DEVICE
from samestep.backends.strict.placement import memory_of
from samestep.compat_tests.checking.jobs import CheckedJob, lowers
from samestep.compat_tests.checking.judges import can_judge, judge
from samestep.compat_tests.checking.ports import built_port
from samestep.compat_tests.checking.report import CheckReport
from samestep.compat_tests.workloads import targets
from samestep.compat_tests.workloads.job import regression_loss
from samestep.engine.lifecycle import ManagedOptimizer
from samestep.processes import child
from samestep.quirks.findings import CEREBRAS, VENDORS, Finding, PortabilityError
from samestep.utils.trees import map_tensors, tensors_in

STEPS = 12  # enough to reach work that an optimizer does only every 10 steps
_NEVER_REPLAYED = {"host-read", "dynamic-shape", "replaced-state"}
_EXPLAIN_A_GAP = {"late-state", "python-state", "python-counter", "host-tensor"}


def check_optimizer(
    target: Callable[..., Any] | str,
    arguments: Mapping[str, Any],
    backend_name: str = "strict",
    vendors: Sequence[str] = VENDORS,
) -> CheckReport:
    """`samestep.check`, with the optimizer's arguments apart from its own."""
    subject = _CheckedOptimizer(target, arguments)
    backend = _backend(backend_name, vendors)
    if lowers(backend):  # a step that fails to lower spoils all later ones in its process
        report = child.forked(lambda: _check(subject, backend))
    else:
        report = _check(subject, backend)
    cls = subject.make
    if not report and isinstance(cls, type) and not issubclass(cls, ManagedOptimizer):
        named = [vendor for vendor in vendors if backend.name.startswith(vendor)]
        report.cured_by_port = _cured_by_port(cls, arguments, named or vendors)
    return report


def _cured_by_port(cls: Any, arguments: Mapping[str, Any], vendors: Sequence[str]) -> bool:
    try:
        built_port(cls, {**arguments, "backend": create_backend("strict", vendors=vendors)})
    except (PortabilityError, UsageError):
        return False
    return True


def _check(subject: _CheckedOptimizer, backend: Backend) -> CheckReport:
    report = CheckReport(subject.name, backend.name, backend.evidence)
    needs_cerebras = subject.make.__module__.startswith("cerebras.")
    if not needs_cerebras and not isinstance(backend, StrictBackend):
        # On a plain CPU first, so that the optimizer's own error is not taken for a vendor's.
        with subject.running():
            subject.job(Backend()).train()
    with subject.running():
        job = subject.job(backend)
        report.findings, notes = judge(job)
    report.notes = subject.notes + notes
    replayable = _NEVER_REPLAYED.isdisjoint(finding.kind for finding in report.findings)
    if isinstance(backend, StrictBackend) and not backend.capabilities.retrace and replayable:
        _replay(subject, job, backend, report)
    return report


def _backend(name: str, vendors: Sequence[str]) -> Backend:
    if name == "strict":
        return create_backend(name, vendors=vendors)  # one of its own, with no history
    if set(vendors) != set(VENDORS):
        raise UsageError(f"Only strict has a choice of vendors. Leave it out for {name}.")
    if not can_judge(backend := get_backend(name)):
        raise UsageError(
            f"The {name} backend runs whatever it is given, so it can judge nothing. "
            "Choose strict, xla or cerebras:validate."
        )
    return backend


def _replay(
    subject: _CheckedOptimizer, eager: CheckedJob, backend: StrictBackend, report: CheckReport
) -> None:
    with subject.running():
        replayed = subject.job(backend)
        start = _weights(replayed)
        replay_first_step(replayed, backend)
    expected = _weights(eager)
    if not expected.isfinite().all() or torch.equal(expected, start):
        report.notes.append("The weights stayed put or diverged, so a replay could show nothing.")
        return
    report.replay_gap = ((_weights(replayed) - expected).norm() / (expected - start).norm()).item()
    if report.replay_gap < 1e-4:
        return
    outcome = f"Replaying the first step puts the next {STEPS - 1} off by {report.replay_gap:.1%}."
    if any(finding.kind in _EXPLAIN_A_GAP for finding in report.findings):
        report.notes.append(outcome)
    else:
        reason = f"{outcome} Something that the step depends on changes on the host."
        site = eager.site()
        report.findings.append(Finding("python-state", *site, reason, KEEP_ON_DEVICE, (CEREBRAS,)))


def _weights(job: CheckedJob) -> Tensor:
    return torch.cat([param.detach().reshape(-1) for param in job.model.parameters()])


class _CheckedOptimizer:
    """The optimizer under check, and how to build it."""

    def __init__(self, target: Callable[..., Any] | str, arguments: Mapping[str, Any]) -> None:
        self.make: Any = targets.load(target) if isinstance(target, str) else target
        unwrapped = getattr(self.make, "func", self.make)  # of a partial
        self.name: str = getattr(unwrapped, "__qualname__", str(target))
        self.notes: list[str] = []
        self._arguments = dict(arguments)
        cls = self.make if isinstance(self.make, type) else None
        if not (issubclass(cls, torch.optim.Optimizer) if cls else callable(self.make)):
            raise UsageError(
                f"{self.name} is neither a subclass of torch.optim.Optimizer nor a function "
                "that makes one from parameters."
            )
        signature = inspect.signature(self.make)
        try:
            signature.bind(None, **arguments)
        except TypeError as error:
            raise UsageError(
                f"{self.name} cannot take parameters and these arguments: {error}. Give each "
                "as --arg NAME=VALUE, or as a keyword of samestep.check."
            ) from None
        self._takes_model = next(iter(signature.parameters)) == "model"
        takes_kwargs = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        ours = cls is not None and issubclass(cls, ManagedOptimizer)
        self._takes_backend = ours and (takes_kwargs or "backend" in signature.parameters)

    def job(self, backend: Backend) -> CheckedJob:
        rng = np.random.RandomState(0)  # the same numbers in every version

        def draw(*shape: int) -> Tensor:
            return torch.from_numpy(rng.normal(size=shape)).float()

        net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 6))
        with torch.no_grad():
            for param in net.parameters():
                param.copy_(draw(*param.shape) / 4)
        batches = [(draw(8, 2, 4, 4), draw(8, 6)) for _ in range(STEPS)]
        return CheckedJob(backend, net, self._build, batches, regression_loss)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Seeds torch for the block alone, and blames the optimizer for the block's errors."""
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.default_generator.manual_seed(0)
                yield
        except SetupError:
            raise
        except UsageError as error:
            raise UsageError(f"{self.name} cannot be checked. {error}") from error
        except Exception as error:
            cause = targets.explain(error)
            raise UsageError(f"{self.name} cannot train a small net on a CPU: {cause}") from error

    def _build(self, model: nn.Module, backend: Backend) -> Any:
        arguments = self._arguments | ({"backend": backend} if self._takes_backend else {})
        if self._takes_model:
            return self.make(model, **arguments)
        params = list(model.parameters())
        try:
            return self.make(params, **arguments)
        except (ValueError, AssertionError) as refusal:
            try:
                optimizer = self.make([p for p in params if p.ndim == 2], **arguments)
            except Exception:
                raise refusal from None
        for param in params:
            param.requires_grad_(param.ndim == 2)
        self.notes = [f"{self.name} refused other shapes, so it was given only a matrix."]
        return optimizer


def replay_first_step(job: CheckedJob, backend: StrictBackend) -> None:
    """Train as a wafer does: record the first step, and repeat it without running its Python.

    Each operation writes where it wrote the first time.
    """
    tracer = backend.inspector.tracer
    calls: list[tuple[Any, Any, Any, list[Tensor]]] = []
    inputs: list[Tensor] = []

    def frozen(tensor: Tensor) -> Tensor:
        # An alias keeps the shape that the tensor has now. The host's values stay as they are now.
        return tensor.clone() if tracer.placement.is_on_host(tensor) else tensor.detach()

    def listen(op: Any, args: Any, kwargs: Any, result: Any) -> None:
        outputs = [tensor.detach() for tensor in tensors_in(result)]
        if op is torch.ops.aten.lift_fresh.default:
            calls.append((torch.clone, [args[0].clone()], {}, outputs))
        elif torch.Tag.inplace_view not in op.tags:
            calls.append((op, map_tensors(frozen, args), map_tensors(frozen, kwargs), outputs))

    tracer.listener = listen
    job.after_step.append(lambda batch, results: inputs.extend(tensors_in(batch)))
    with backend.inspector.findings():
        job.train(steps=1)
    tracer.listener = None

    with torch.no_grad():
        for batch in job.batches[1:]:
            for target, value in zip(inputs, tensors_in(batch), strict=True):
                target.copy_(value)
            for op, args, kwargs, outputs in calls:
                for target, value in zip(outputs, tensors_in(op(*args, **kwargs)), strict=True):
                    if memory_of(target) is not memory_of(value):
                        target.copy_(value)
