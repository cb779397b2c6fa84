"""The one training loop, which the suite, `train`, `check` and `compare` all run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.engine.lifecycle import ManagedOptimizer

MakeOptimizer = Callable[[nn.Module, Backend], Any]  # gives one, or several to step in order
Loss = Callable[[nn.Module, Any], Tensor]


def classification_loss(model: nn.Module, batch: Any) -> Tensor:
    """The cross-entropy on a batch of (inputs, labels)."""
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def regression_loss(model: nn.Module, batch: Any) -> Tensor:
    """The mean squared error on a batch of (inputs, targets)."""
    inputs, targets = batch
    return F.mse_loss(model(inputs), targets)


class Job:
    """Prepares `model`, and builds its optimizers. The last of them moves the weights."""

    def __init__(
        self,
        backend: Backend,
        model: nn.Module,
        make_optimizer: MakeOptimizer,
        loss: Loss = classification_loss,
    ) -> None:
        self.backend, self.loss = backend, loss
        self.model: Any = backend.prepare(model)
        made = make_optimizer(self.model, backend)
        self.optimizers: list[Any] = list(made) if isinstance(made, list | tuple) else [made]
        self.optimizer = self.optimizers[-1]

    def run(
        self,
        batches: Sequence[Any] | Callable[[], Iterable[Any]],
        steps: int | None = None,
        *,
        sharded: bool = False,
        after_each: Callable[[Any, Any], object] = lambda batch, result: None,
        after_last: Callable[[], object] | None = None,
    ) -> None:
        """Take `steps` steps, or one for each of a sequence of batches.

        `after_last` is called inside the loop, the only place where a wafer hands over its state.
        """
        if not callable(batches):
            steps = steps or len(batches)
            batches = partial(list, batches)
        step = self.backend.step(self.step)
        sharded &= self.backend.world_size > 1  # a lone rank's batches are for a cluster to split
        for done, batch in enumerate(self.backend.batches(batches, steps, sharded=sharded), 1):
            after_each(batch, step(batch))
            if after_last and done == steps:
                after_last()

    def step(self, batch: Any) -> Any:
        """What the backend runs, records or traces. It returns the loss."""
        loss = self.loss(self.model, batch)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
        self.optimizer.zero_grad()
        return loss

    @property
    def objects(self) -> dict[str, Any]:
        """The keywords for `save` and `load`."""
        preconditioner = self.optimizers[0] if len(self.optimizers) > 1 else None
        return {"model": self.model, "optimizer": self.optimizer, "preconditioner": preconditioner}

    def named(self) -> list[tuple[str, Tensor]]:
        return list(self.model.named_parameters())

    def state(self) -> dict[str, Any]:
        """The optimizers' live state, by names such as "step of bias" and "shared updates"."""
        found: dict[str, Any] = {}
        for optimizer in self.optimizers:
            for name, param in self.named():
                own = optimizer.state.get(param, {})
                found |= {f"{key} of {name}": value for key, value in own.items()}
            if isinstance(optimizer, ManagedOptimizer):
                found |= {f"shared {key}": t for key, t in optimizer.state_store.shared.items()}
        return found

    def tensors(self) -> dict[str, Tensor]:
        """The live weights, and the tensors among the state."""
        state = {key: value for key, value in self.state().items() if isinstance(value, Tensor)}
        return dict(self.named()) | state

    def weights(self) -> dict[str, Tensor]:
        """A copy of the weights on the host."""
        return {name: self.backend.to_host(weight).clone() for name, weight in self.named()}

    def values(self) -> dict[str, Tensor]:
        """A copy of `tensors` on the host."""
        return {name: self.backend.to_host(t).clone() for name, t in self.tensors().items()}
