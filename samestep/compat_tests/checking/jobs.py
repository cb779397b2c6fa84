"""A model, its optimizers and its data, trained in the same way on any backend."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep._errors import UsageError
from samestep.backends.base import Backend
from samestep.backends.inspector import inspector_of
from samestep.backends.strict import StrictBackend
from samestep.engine.optimizer import Optimizer

MakeOptimizer = Callable[[nn.Module, Backend], Any]
Loss = Callable[[nn.Module, Any], Tensor]


def classification_loss(model: nn.Module, batch: Any) -> Tensor:
    """The cross-entropy on a batch of (inputs, labels)."""
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def lowers(backend: Backend) -> bool:
    """Whether `backend` is Cerebras's tracer."""
    return inspector_of(backend) is not None and not backend.capabilities.numbers


class Job:
    """Prepares `model`, and builds its optimizers.

    Attributes:
        around_step: wraps the Python of each step.
        after_step: each is called after each step, with its batch and what it returned.
        keep_gradients: a step returns the gradients too, and not only the loss.
    """

    def __init__(
        self,
        backend: Backend,
        model: nn.Module,
        make_optimizer: MakeOptimizer,
        batches: Sequence[Any],
        loss: Loss = classification_loss,
    ) -> None:
        self.backend, self.batches, self._loss = backend, batches, loss
        self.model = backend.prepare(model)
        with _building(backend):
            made = make_optimizer(self.model, backend)
        self.optimizers: list[Any] = list(made) if isinstance(made, list | tuple) else [made]
        self._steppers = [self._enrol(optimizer) for optimizer in self.optimizers]
        self.around_step: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
        self.after_step: list[Callable[[Any, dict[str, Tensor]], None]] = []
        self.keep_gradients = False

    def run(self, steps: int | None = None) -> None:
        """Take one step for each batch, or for the first few."""
        step = self.backend.step(self._step)
        for batch in self.backend.batches(self.batches, steps or len(self.batches)):
            results = step(batch)
            for listener in self.after_step:
                listener(batch, results)

    def _enrol(self, optimizer: Any) -> Callable[..., object]:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(f"It gives a {type(optimizer).__name__}, not a torch.optim.Optimizer.")
        if callable(train := getattr(optimizer, "train", None)):  # schedule-free ones have modes
            train()
        if isinstance(optimizer, Optimizer):
            if not optimizer._communicates:  # as if it had been given `backend=`
                optimizer._backend, optimizer._communicates = self.backend, True
                optimizer.preinitialize()
        elif lowers(self.backend):
            from samestep.backends.cerebras import foreign

            return foreign.stepper(optimizer)
        return optimizer.step

    def _step(self, batch: Any) -> dict[str, Tensor]:
        def closure() -> Tensor:
            self.model.zero_grad()
            loss = self._loss(self.model, batch)
            loss.backward()
            return loss

        with self.around_step():
            results = {"loss": closure().detach()}
            for name, param in self.model.named_parameters() if self.keep_gradients else ():
                if param.grad is not None:
                    results[f"gradient of {name}"] = param.grad.clone()
            for optimizer, step in zip(self.optimizers, self._steppers, strict=True):
                step(*[closure] * _needs_closure(optimizer))
            self.optimizers[-1].zero_grad()
        return results


def _building(backend: Backend) -> AbstractContextManager[object]:
    if isinstance(backend, StrictBackend):
        return backend.inspector.tracer.placing()
    return backend.initializing()


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
