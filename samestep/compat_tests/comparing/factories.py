"""Runs the job that a factory builds."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from samestep._errors import SetupError, UsageError
from samestep.backends.base import Backend
from samestep.compat_tests.checking.jobs import CheckedJob
from samestep.compat_tests.checking.judges import can_judge, judge
from samestep.compat_tests.comparing.instruments import Instruments, InstrumentsFor, seed_all
from samestep.compat_tests.comparing.results import Place, RunRequest
from samestep.compat_tests.workloads import digits, targets
from samestep.compat_tests.workloads.job import Loss, MakeOptimizer, classification_loss
from samestep.compat_tests.workloads.recipes import recipe
from samestep.data import LoaderSource, stream
from samestep.scripts.job import ScriptJob
from samestep.utils.callers import definition_site
from samestep.utils.trees import leaves, map_tensors

_CONTRACT = (
    "The factory must take no arguments and return (model, make_optimizer, loader), or those "
    "and a loss, where make_optimizer takes (model, backend) and the loss (model, batch)."
)


class _ObservedJob(CheckedJob):
    def __init__(self, instruments: Instruments, model: nn.Module, make: Any, *parts: Any) -> None:
        self._instruments, observer = instruments, instruments.observer
        with contextlib.ExitStack() as moving:

            def make_optimizer(model: nn.Module, backend: Backend) -> Any:
                moving.close()
                return make(model, backend)

            moving.enter_context(observer.moving(model))
            super().__init__(observer.backend, model, make_optimizer, *parts)
        if observer.record.has_numbers:
            end_step = functools.partial(instruments.end_step, optimizers=self.optimizers)
            self.after_step.append(lambda batch, held: self.backend.on_host(end_step, held))

    def step(self, batch: Any) -> dict[str, Tensor]:
        instruments, observer = self._instruments, self._instruments.observer
        if not observer.record.has_numbers:
            return super().step(batch)
        with self.around_step():
            for path, leaf in leaves(batch):
                if isinstance(leaf, Tensor):
                    observer.keep("batch" + "".join(f"[{key!r}]" for key in path), leaf, "data")
            with instruments.active():
                loss = self.compute_gradients(batch)
            observer.keep("loss", loss, "loss")
            observer.keep_gradients(self.optimizers)
            instruments.set_updating(True)
            with instruments.active():
                self.update(batch)
            instruments.set_updating(False)
        return observer.take_held()


def run_factory(
    request: RunRequest, instruments_for: InstrumentsFor, backend: Backend
) -> Instruments:
    assert not isinstance(request.job, ScriptJob)
    factory = _digits if request.job is None else targets.load(request.job)
    model, make_optimizer, loader, loss = _workload(request.job, factory)
    instruments: Instruments = instruments_for(backend, definition_site(factory).file)
    record, batches = instruments.record, _common_batches(loader, request)
    instruments.observer.locator.fallback = Place(None, *definition_site(factory))
    try:
        job = _ObservedJob(instruments, model, make_optimizer, batches, loss)
        update = f"{type(job.optimizer).__name__}.step", _site_of(make_optimizer, factory)
        record.update_places = [update] * request.steps
        seed_all()
        if can_judge(backend):
            record.findings, record.notes = judge(job)
        else:
            job.train()
        instruments.conclude(backend.step)
    except UsageError as error:
        raise UsageError(f"{request.job}: make_optimizer went wrong. {error}") from error
    except Exception as error:  # the user's code, or the vendor's
        record.error = str(error) if isinstance(error, SetupError) else targets.explain(error)
        record.mends = sorted(backend.mends_used)
    return instruments


def _site_of(function: Any, otherwise: Any) -> Place:
    return Place(None, *definition_site(function if inspect.isfunction(function) else otherwise))


def _digits() -> tuple[Any, ...]:
    return digits.make_net(0), recipe("sgd").build, digits.training_batches(0)


def _workload(
    name: str | None, factory: Any
) -> tuple[nn.Module, MakeOptimizer, LoaderSource, Loss]:
    seed_all()
    try:
        parts = factory()
    except Exception as error:  # the user's code
        raise UsageError(f"{name} failed: {targets.explain(error)} {_CONTRACT}") from error
    if not (isinstance(parts, tuple) and len(parts) in (3, 4)):
        raise UsageError(f"{name} did not return a tuple of three or four. {_CONTRACT}")
    model, make_optimizer, loader, loss = (*parts, classification_loss)[:4]
    has_batches = callable(loader) or isinstance(loader, Iterable)
    if not (isinstance(model, nn.Module) and callable(make_optimizer) and has_batches):
        types = ", ".join(type(part).__name__ for part in parts)
        raise UsageError(f"{name} returned ({types}). {_CONTRACT}")
    return model, make_optimizer, loader, loss


def _common_batches(loader: LoaderSource, request: RunRequest) -> list[Any]:
    """The first run's: another torch may draw other random numbers."""
    if (path := request.start / "batches.pt").exists():
        return list(torch.load(path, weights_only=False))[: request.steps]  # this command's own
    try:
        batches = [map_tensors(Tensor.clone, b) for b in stream(loader, request.steps, None)]
    except UsageError:
        raise
    except Exception as error:  # the user's code
        raise UsageError(f"The loader failed: {targets.explain(error)}") from error
    torch.save(batches, path.with_suffix(".draft"))
    path.with_suffix(".draft").rename(path)
    return batches
