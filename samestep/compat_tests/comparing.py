"""Trains one model on several backends, each in its own process, to find where they diverge."""

from __future__ import annotations

import itertools
import math
import random
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from samestep._errors import SetupError, UsageError
from samestep.backends.registry import get_backend
from samestep.compat_tests.checking.jobs import CheckedJob
from samestep.compat_tests.checking.judges import can_judge, judge
from samestep.compat_tests.workloads import digits, targets
from samestep.compat_tests.workloads.job import Loss, MakeOptimizer, classification_loss
from samestep.compat_tests.workloads.recipes import recipe
from samestep.data import LoaderSource, stream
from samestep.processes import child
from samestep.quirks.findings import Finding
from samestep.utils.trees import map_tensors

Status = Literal["reference", "agrees", "differs", "lowers", "findings", "failed", "unavailable"]

_FLOOR = 0.01  # keeps rounding noise around zero from counting as a difference
_CONTRACT = (
    "The factory must take no arguments and return (model, make_optimizer, loader), or those "
    "and a loss, where make_optimizer takes (model, backend) and the loss (model, batch)."
)


@dataclass(frozen=True)
class Difference:
    """The first tensor whose gap passed the tolerance. Steps count from 1."""

    step: int
    tensor: str
    gap: float


@dataclass
class BackendOutcome:
    """One row of a comparison.

    Attributes:
        is_reference: later backends were compared with this one.
        gaps: for each step, the largest `gap` of any tensor.
        mends: the names of those that the backend used.
    """

    backend: str
    status: Status
    evidence: str = "not-run"
    is_reference: bool = False
    gaps: list[float] = field(default_factory=list)
    first_difference: Difference | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    mends: list[str] = field(default_factory=list)

    def add_step(
        self, ours: Mapping[str, Tensor], reference: Mapping[str, Tensor], tolerance: float
    ) -> None:
        """Compare the next step's tensors, which come in the order that a step computes them."""
        gaps = {name: gap(ours.get(name), reference.get(name)) for name in {**reference, **ours}}
        self.gaps.append(max(gaps.values()))
        for name, size in gaps.items():
            if size > tolerance and self.first_difference is None:
                self.first_difference = Difference(len(self.gaps), name, size)


def gap(ours: Tensor | None, reference: Tensor | None) -> float:
    """max |ours − reference| / (max |reference| + 0.01), or infinity where that makes no sense."""
    if ours is None or reference is None or ours.shape != reference.shape:
        return math.inf
    ours, reference = ours.double(), reference.double()
    finite = reference.isfinite()
    if not torch.allclose(ours[~finite], reference[~finite], equal_nan=True):
        return math.inf
    if not finite.any():
        return 0.0
    size = (ours - reference)[finite].abs().max() / (reference[finite].abs().max() + _FLOOR)
    return size.item() if size.isfinite() else math.inf


def compare(
    factory: str | None,
    backends: Sequence[str],
    pythons: Mapping[str, str],
    steps: int,
    tolerance: float,
    timeout: float,
) -> list[BackendOutcome]:
    """Each backend's outcome. The first that gives numbers is the reference.

    Args:
        factory: "file.py:name" or "module:name". None means the digits.
        pythons: interpreters, by the name of a backend or of its vendor.
    """
    outcomes: list[BackendOutcome] = []
    with tempfile.TemporaryDirectory(prefix="samestep-compare-") as folder:
        for name in backends:
            has_reference = any(outcome.is_reference for outcome in outcomes)
            python = pythons.get(name) or pythons.get(name.partition(":")[0])
            request = _Request(factory, name, steps, tolerance, folder, has_reference)
            try:
                outcome = child.call(child.interpreter(python), timeout, _run_backend, request)
            except child.Lost as error:
                outcome = BackendOutcome(name, "failed", error=str(error))
            except SetupError as error:
                hint = "" if python else f" To use another environment, pass --python {name}=PATH."
                outcome = BackendOutcome(name, "unavailable", error=f"{error}{hint}")
            outcomes.append(outcome)
    return outcomes


@dataclass(frozen=True)
class _Request:
    """What to run. All backends share `folder`, where the reference leaves its tensors."""

    factory: str | None
    backend: str
    steps: int
    tolerance: float
    folder: str
    has_reference: bool


def _run_backend(request: _Request) -> BackendOutcome:
    """In the backend's process: train, and compare each step with the reference, or be it."""
    # A wafer hands over its state only at steps named beforehand.
    options: dict[str, Any] = {"checkpoint_steps": 1} if request.backend == "cerebras" else {}
    backend = get_backend(request.backend, **options)
    model, make_optimizer, loader, loss = _workload(request.factory)
    batches = _common_start(model, loader, request)
    numbers = backend.capabilities.numbers
    outcome = BackendOutcome(request.backend, "failed", backend.evidence)
    step_files = (Path(request.folder, f"step-{number}.pt") for number in itertools.count(1))

    def record(results: dict[str, Tensor]) -> None:
        tensors = results | {name: backend.to_host(t) for name, t in _live_tensors(job).items()}
        tensors = {name: tensor.detach().to_dense().clone() for name, tensor in tensors.items()}
        if request.has_reference:
            reference = torch.load(next(step_files), weights_only=True)
            outcome.add_step(tensors, reference, request.tolerance)
        else:
            torch.save(tensors, next(step_files))

    try:
        job = CheckedJob(backend, model, make_optimizer, batches, loss)
        if numbers:
            job.keep_gradients = True
            job.after_step.append(lambda _, results: backend.on_host(record, results))
        if can_judge(backend):
            outcome.findings, outcome.notes = judge(job)
        else:
            job.train()
    except UsageError as error:
        raise UsageError(f"{request.factory}: make_optimizer went wrong. {error}") from error
    except Exception as error:  # the user's code, or the vendor's
        outcome.error = str(error) if isinstance(error, SetupError) else targets.explain(error)
        return outcome
    finally:
        outcome.mends = sorted(backend.mends_used)

    finished = Path(request.folder, f"step-{request.steps}.pt").exists()
    outcome.is_reference = numbers and finished and not request.has_reference
    if outcome.first_difference is not None:
        outcome.status = "differs"
        dropout = nn.modules.dropout._DropoutNd  # noqa: SLF001
        if any(isinstance(m, dropout) and m.p for m in model.modules()):
            outcome.notes.append("Each backend draws its own dropout. Set p to 0 to compare.")
    elif outcome.findings:
        outcome.status = "findings"
    else:
        outcome.status = "reference" if outcome.is_reference else "agrees" if numbers else "lowers"
    return outcome


def _digits() -> tuple[Any, ...]:
    return digits.make_net(0), recipe("sgd").build, digits.training_batches(0)


def _workload(target: str | None) -> tuple[nn.Module, MakeOptimizer, LoaderSource, Loss]:
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    factory = _digits if target is None else targets.load(target)
    try:
        parts = factory()
    except Exception as error:  # the user's code
        raise UsageError(f"{target} failed: {targets.explain(error)} {_CONTRACT}") from error
    if not (isinstance(parts, tuple) and len(parts) in (3, 4)):
        raise UsageError(f"{target} did not return a tuple of three or four. {_CONTRACT}")
    model, make_optimizer, loader, loss = (*parts, classification_loss)[:4]
    has_batches = callable(loader) or isinstance(loader, Iterable)
    if not (isinstance(model, nn.Module) and callable(make_optimizer) and has_batches):
        types = ", ".join(type(part).__name__ for part in parts)
        raise UsageError(f"{target} returned ({types}). {_CONTRACT}")
    return model, make_optimizer, loader, loss


def _common_start(model: nn.Module, loader: LoaderSource, request: _Request) -> list[Any]:
    """The first process's weights and batches: another torch may draw other random numbers."""
    start = Path(request.folder, "start.pt")
    if start.exists():
        weights, batches = torch.load(start, weights_only=False)  # this command's own file
        model.load_state_dict(weights)
    else:
        try:
            batches = [map_tensors(Tensor.clone, b) for b in stream(loader, request.steps, None)]
        except UsageError:
            raise
        except Exception as error:  # the user's code
            raise UsageError(f"The loader failed: {targets.explain(error)}") from error
        torch.save((model.state_dict(), batches), start.with_suffix(".draft"))
        start.with_suffix(".draft").rename(start)
    torch.manual_seed(0)  # backends with the same RNG then draw the same dropout
    return batches


def _live_tensors(job: CheckedJob) -> dict[str, Tensor]:
    held = job.state() | job.model.state_dict(keep_vars=True)
    held |= dict(job.model.named_buffers())  # some are left out of a state dict
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}
