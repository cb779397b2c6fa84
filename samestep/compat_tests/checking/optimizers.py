"""Builds any optimizer around a small net, and has a backend judge it."""

from __future__ import annotations

import contextlib
import inspect
import warnings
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
from samestep.compat_tests.checking.jobs import CheckedJob, lowers
from samestep.compat_tests.checking.judges import can_judge, judge
from samestep.compat_tests.checking.ports import built_port
from samestep.compat_tests.checking.replay import replay_first_step
from samestep.compat_tests.checking.report import CheckReport
from samestep.compat_tests.workloads import targets
from samestep.compat_tests.workloads.job import regression_loss
from samestep.engine.lifecycle import ManagedOptimizer
from samestep.processes import child
from samestep.quirks.findings import CEREBRAS, VENDORS, Finding, PortabilityError

STEPS = 12  # passes the first refresh of an optimizer that has one every 10
_NEVER_REPLAYED = {"host-read", "dynamic-shape", "replaced-state"}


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
    kind = subject.make
    if not report and isinstance(kind, type) and not issubclass(kind, ManagedOptimizer):
        named = [vendor for vendor in vendors if backend.name.startswith(vendor)]
        report.cured_by_port = _cured_by_port(kind, arguments, named or vendors)
    return report


def _cured_by_port(kind: Any, arguments: Mapping[str, Any], vendors: Sequence[str]) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            built_port(kind, {**arguments, "backend": create_backend("strict", vendors=vendors)})
    except (PortabilityError, UsageError):
        return False
    return True


def _check(subject: _CheckedOptimizer, backend: Backend) -> CheckReport:
    report = CheckReport(subject.name, backend.name, backend.evidence)
    # An error of its own must not be taken for a vendor's. Cerebras's own run nowhere else.
    if not subject.make.__module__.startswith("cerebras.") and not isinstance(
        backend, StrictBackend
    ):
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
    right = _weights(eager)
    if not right.isfinite().all() or torch.equal(right, start):
        report.notes.append("Its weights stayed put or diverged, so a replay could show nothing.")
        return
    report.replay_gap = ((_weights(replayed) - right).norm() / (right - start).norm()).item()
    if report.replay_gap < 1e-4:
        return
    outcome = f"Replaying the first step puts the next {STEPS - 1} off by {report.replay_gap:.1%}."
    if any(
        finding.kind in ("late-state", "python-state", "python-counter")
        for finding in report.findings
    ):
        report.notes.append(outcome)
    else:
        reason = f"{outcome} Something that it depends on changes on the host."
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
        kind = self.make if isinstance(self.make, type) else None
        if not (issubclass(kind, torch.optim.Optimizer) if kind else callable(self.make)):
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
        open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        ours = kind is not None and issubclass(kind, ManagedOptimizer)
        self._takes_backend = ours and (open_ended or "backend" in signature.parameters)

    def job(self, backend: Backend) -> CheckedJob:
        random = np.random.RandomState(0)  # the same numbers in every version

        def draw(*shape: int) -> Tensor:
            return torch.from_numpy(random.normal(size=shape)).float()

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
        self.notes = ["It refused parameters of other shapes, so it was given only a matrix."]
        return optimizer
