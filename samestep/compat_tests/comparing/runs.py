"""One backend's part in a comparison. It runs in that backend's own process."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep._errors import SetupError, UsageError
from samestep.backends.registry import get_backend
from samestep.compat_tests.checking.jobs import CheckedJob
from samestep.compat_tests.checking.judges import can_judge, judge
from samestep.compat_tests.comparing.outcomes import BackendOutcome
from samestep.compat_tests.workloads import digits, targets
from samestep.compat_tests.workloads.job import Loss, MakeOptimizer, classification_loss
from samestep.compat_tests.workloads.recipes import recipe
from samestep.data import LoaderSource, stream
from samestep.utils.trees import map_tensors

_CONTRACT = (
    "must take no arguments and return (model, make_optimizer, loader), or those and a loss, "
    "where make_optimizer takes (model, backend) and the loss (model, batch)"
)


@dataclass(frozen=True)
class Request:
    """What to run. All backends share `folder`, where the reference leaves its tensors."""

    factory: str | None
    backend: str
    steps: int
    tolerance: float
    folder: str
    has_reference: bool


def run_backend(request: Request) -> BackendOutcome:
    """Train, and compare every step with the reference's, or become the reference."""
    # A wafer hands over its state only at steps named beforehand.
    options: dict[str, Any] = {"checkpoint_steps": 1} if request.backend == "cerebras" else {}
    backend = get_backend(request.backend, **options)
    model, make_optimizer, loader, loss = _workload(request.factory)
    batches = _common_start(model, loader, request)
    numbers = backend.capabilities.numbers
    outcome = BackendOutcome(request.backend, "failed", backend.evidence)
    step_files = (Path(request.folder, f"step-{number}.pt") for number in itertools.count(1))

    def record(results: dict[str, Tensor]) -> None:
        tensors = results | {name: backend.to_host(tensor) for name, tensor in _held(job).items()}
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

    is_whole = Path(request.folder, f"step-{request.steps}.pt").exists()
    outcome.is_reference = numbers and is_whole and not request.has_reference
    if outcome.first_difference is not None:
        outcome.status = "differs"
        dropout = nn.modules.dropout._DropoutNd  # noqa: SLF001
        if any(isinstance(m, dropout) and m.p for m in model.modules()):
            outcome.notes.append(
                "Each backend draws its own dropout. Set its rate to 0 to compare."
            )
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
        raise UsageError(f"{target} failed: {targets.explain(error)} It {_CONTRACT}.") from error
    if not (isinstance(parts, tuple) and len(parts) in (3, 4)):
        raise UsageError(f"{target} {_CONTRACT}.")
    model, make_optimizer, loader, loss = (*parts, classification_loss)[:4]
    has_batches = callable(loader) or isinstance(loader, Iterable)
    if not (isinstance(model, nn.Module) and callable(make_optimizer) and has_batches):
        kinds = ", ".join(type(part).__name__ for part in parts)
        raise UsageError(f"{target} returned ({kinds}). It {_CONTRACT}.")
    return model, make_optimizer, loader, loss


def _common_start(model: nn.Module, loader: LoaderSource, request: Request) -> list[Any]:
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
    torch.manual_seed(0)  # backends on the same generator then draw the same dropout
    return batches


def _held(job: CheckedJob) -> dict[str, Tensor]:
    held = job.state() | job.model.state_dict(keep_vars=True)
    held |= dict(job.model.named_buffers())  # some are left out of a state dict
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}
