"""Small runs for the checks of checkpoints and masks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.compat_tests.workloads.recipes import recipe
from samestep.engine.checkpoints.save_load import save
from samestep.engine.optimizer import Optimizer, ParamGroup, Params
from samestep.engine.rules import Options, State, Update
from samestep.state.slots import Slot


def make_batches(rank: int, first: int, steps: int) -> list[tuple[Tensor, Tensor]]:
    """Inputs and targets for `Run`, which depend only on the rank and the step."""

    def batch(step: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(100 * step + rank)
        return torch.randn(4, 12, generator=generator), torch.randn(4, 8, generator=generator)

    return [batch(step) for step in range(first, first + steps)]


class Run:
    """A layer with more weights than any recipe sends in a step, so that residuals build up.

    Attributes:
        objects: the keywords for `save` and `load`.
    """

    def __init__(self, backend: Backend, optimizer: str, seed: int) -> None:
        torch.manual_seed(seed)
        self.backend, self.model = backend, backend.prepare(nn.Linear(12, 8))
        self._steppers = recipe(optimizer).build(self.model, backend)
        self.optimizer: Any = self._steppers[-1]
        self.objects: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer}
        self.objects["preconditioner"] = self._steppers[0] if len(self._steppers) > 1 else None

    def take(self, first: int, steps: int, save_to: Path | None = None) -> None:
        """Train in the backend's runner, and save in its loop after the last step."""

        @self.backend.step
        def step(inputs: Tensor, targets: Tensor) -> Tensor:
            loss = F.mse_loss(self.model(inputs), targets)
            loss.backward()
            for stepper in self._steppers:
                stepper.step()
            self.optimizer.zero_grad()
            return loss

        loader = partial(make_batches, self.backend.rank, first, steps)
        for done, batch in enumerate(self.backend.batches(loader, steps, sharded=True), start=1):
            step(*batch)
            if save_to is not None and done == steps:
                save(save_to, **self.objects)

    def tensors(self) -> dict[str, Tensor]:
        """The live weights and slots, by names such as "weight" and "step of weight"."""
        found: dict[str, Tensor] = dict(self.model.named_parameters())
        for name, param in self.model.named_parameters():
            found |= {f"{key} of {name}": t for key, t in self.optimizer.state[param].items()}
        return found

    def values(self) -> dict[str, Tensor]:
        """A copy of `tensors` on the host."""
        return {name: self.backend.to_host(t).clone() for name, t in self.tensors().items()}


class SquareFactor(Optimizer):
    """Its slots count up. Two of them have the weight's shape, but not its mask."""

    def __init__(self, params: Params, **common: Any) -> None:
        super().__init__(params, {"lr": 0.1}, **common)

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        yield Slot("follows", initial=1)
        yield Slot("dense", initial=1, sparse=False)
        yield Slot("factor", shape=(len(param), len(param)), initial=1)

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        return weight + grad, {name: state[name] + 1 for name in ("follows", "dense", "factor")}
