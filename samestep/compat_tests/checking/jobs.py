"""The job that `check` and `compare` run, on optimizers that anyone may have written."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep._errors import UsageError
from samestep.backends.base import Backend
from samestep.backends.strict import StrictBackend
from samestep.backends.strict.snapshot import site_of
from samestep.compat_tests.workloads.job import Job, Loss, MakeOptimizer
from samestep.engine.optimizer import Optimizer
from samestep.quirks.mends import suspended
from samestep.utils.callers import Site, definition_site


def lowers(backend: Backend) -> bool:
    """Whether `backend` only traces and lowers a step, as Cerebras's does."""
    return backend.inspector is not None and not backend.capabilities.numbers


class CheckedJob(Job):
    """A job for third-party optimizers, which may have modes, need a closure or lack a backend.

    Attributes:
        around_step: wraps the Python of each step.
        after_step: each is called after each step, with its batch and what it returned.
    """

    def __init__(
        self,
        backend: Backend,
        model: nn.Module,
        make_optimizer: MakeOptimizer,
        batches: Sequence[Any],
        loss: Loss,
    ) -> None:
        super().__init__(backend, model, partial(_build, make_optimizer), loss)
        self.batches = batches
        self._steppers = [self._stepper_for(optimizer) for optimizer in self.optimizers]
        self.around_step: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
        self.after_step: list[Callable[[Any, dict[str, Tensor]], None]] = []

    def train(self, steps: int | None = None) -> None:
        """Take one step for each batch, or for the first few."""
        self.run(self.batches, steps, after_each=lambda *args: [f(*args) for f in self.after_step])

    def site(self) -> Site:
        """Where a finding points if no one line is at fault: at the step that the user wrote."""
        for name in ("step", "apply_step", "gradient_exchange", "rule"):
            method = getattr(type(self.optimizer), name, None)
            if inspect.isfunction(method) and not method.__module__.startswith("samestep.engine"):
                return site_of(self.optimizer) if name == "step" else definition_site(method)
        return site_of(self.optimizer)

    def _stepper_for(self, optimizer: Any) -> Callable[..., object]:
        """Set `optimizer` up for the backend, and return the function that steps it."""
        if not isinstance(optimizer, torch.optim.Optimizer):
            name = type(optimizer).__name__
            raise UsageError(f"The function gives a {name}, not a torch.optim.Optimizer.")
        if callable(train := getattr(optimizer, "train", None)):  # schedule-free ones have modes
            train()
        if isinstance(optimizer, Optimizer):
            if not optimizer.step_config.communicates:
                optimizer.use_backend(self.backend)
        elif lowers(self.backend):
            from samestep.backends.cerebras import foreign

            return foreign.stepper(optimizer)
        return optimizer.step

    def step(self, batch: Any) -> dict[str, Tensor]:
        with self.around_step():
            loss = self.compute_gradients(batch).detach()
            self.update(batch)
        return {"loss": loss}

    def compute_gradients(self, batch: Any) -> Tensor:
        self.model.zero_grad()
        loss = self.loss(self.model, batch)
        loss.backward()
        return loss

    def update(self, batch: Any) -> None:
        for optimizer, step in zip(self.optimizers, self._steppers, strict=True):
            if _needs_closure(optimizer):
                step(partial(self.compute_gradients, batch))
            else:
                with suspended():  # no mends, so the verdict holds outside `backend.step` too
                    step()
        self.optimizer.zero_grad()


def _build(make_optimizer: MakeOptimizer, model: nn.Module, backend: Backend) -> Any:
    tracer = backend.inspector.tracer if isinstance(backend, StrictBackend) else None
    with tracer.placing() if tracer else backend.initializing():
        return make_optimizer(model, backend)


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
