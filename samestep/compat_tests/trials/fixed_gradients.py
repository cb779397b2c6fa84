"""Steps an optimizer on gradients chosen beforehand, through any backend's runner."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.compat_tests.workloads.job import Job

Tensors = Mapping[str, Tensor]


class Weights(nn.Module):
    """Bare parameters, with a loss whose gradients are its inputs."""

    def __init__(self, values: Tensors) -> None:
        super().__init__()
        self.names = list(values)
        self.values = nn.ParameterList(value.clone() for value in values.values())

    def named(self) -> list[tuple[str, Tensor]]:
        """The parameters under the names that they were given."""
        return list(zip(self.names, self.values, strict=True))

    def forward(self, grads: Tensors) -> Tensor:
        terms = [(weight * grads[name][0]).sum() for name, weight in self.named() if name in grads]
        return torch.stack([term.float() for term in terms]).sum()


class FixedGradientRun(Job):
    """One model and optimizer on one rank."""

    def __init__(
        self,
        backend: Backend,
        weights: Tensors,
        make_optimizer: Callable[[list[tuple[str, Tensor]]], Any],
    ) -> None:
        super().__init__(
            backend, Weights(weights), lambda *_: make_optimizer(self.named()), nn.Module.__call__
        )

    def named(self) -> list[tuple[str, Tensor]]:
        return list(self.model.named())

    def take(self, steps: Sequence[Tensors], **listeners: Any) -> None:
        """Take one step for each mapping of this rank's gradients."""
        # Cerebras wants a batch dimension that all tensors share.
        batches = [{name: grad[None] for name, grad in grads.items()} for grads in steps]
        self.run(batches, sharded=True, **listeners)


def trajectories(*optimizers: str) -> list[dict[str, Any]]:
    """The cases in data/trajectories.json for these classes."""
    text = (files("samestep.compat_tests") / "data/trajectories.json").read_text()
    return [case for case in json.loads(text) if case["optimizer"] in optimizers]


def as_tensors(values: Mapping[str, Any]) -> dict[str, Tensor]:
    """A case's nested lists, as float32 tensors."""
    return {name: torch.tensor(value, dtype=torch.float32) for name, value in values.items()}
