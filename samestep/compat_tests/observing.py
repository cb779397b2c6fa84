"""Runs a trial on one rank and writes down what happened.

The checks judge these notes in another process, so no verdict relies on the backend under test.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.compat_tests.fixed_gradients import FixedGradientRun, _as_batches
from samestep.compat_tests.trials import STEPS, Trial
from samestep.state.slots import REMAINDER
from samestep.state.trees import map_tensors

_SAVED_AFTER = 3  # steps
_WARM_UP = 2  # steps that may compile

Tensors = dict[str, Tensor]


class Step(NamedTuple):
    """What one step left behind, by parameter."""

    weights: Tensors
    remainders: Tensors  # what rounding took from weights in half precision
    grads_before: Tensors  # as `backward()` returned
    grads_after: Tensors  # as `step()` returned

    def exact(self, name: str) -> Tensor:
        """A weight with its remainder, in float64."""
        return self.weights[name].double() + self.remainders.get(name, torch.zeros(())).double()


@dataclass
class Notes:
    """One rank's run. A backend without numbers gives only the layouts."""

    steps: list[Step] = field(default_factory=list)
    #: The shape, dtype and device of each state tensor: when built, and at the end.
    layouts: list[dict[str, str]] = field(default_factory=list)
    #: The state tensors that were other objects at the end than after the first step.
    replaced: list[str] = field(default_factory=list)
    saved: bytes = b""  # the weights and the optimizer's state_dict(), on the way
    final_state: Tensors = field(default_factory=dict)


class _Run(FixedGradientRun):
    def __init__(
        self, backend: Backend, trial: Trial, weights: Tensors | None = None, **common: Any
    ) -> None:
        super().__init__(
            backend, weights or trial.weights(), partial(trial.build, backend=backend, **common)
        )
        self.trial = trial
        self.after_first_step: dict[str, Any] = {}

    def state(self) -> dict[str, Any]:
        return {
            f"{name}.{key}": value
            for name, weight in self.model.named()
            for key, value in self.optimizer.state[weight].items()
        }

    def state_on_host(self) -> Tensors:
        tensors = {key: value for key, value in self.state().items() if isinstance(value, Tensor)}
        return _copy({key: self.backend.to_host(value) for key, value in tensors.items()})

    def layout(self) -> dict[str, str]:
        return {
            key: f"{value.dtype}{list(value.shape)} on {value.device.type}"
            if isinstance(value, Tensor)
            else f"a {type(value).__name__}"
            for key, value in self.state().items()
        }

    def steps(self, gradients: Sequence[Tensors]) -> Iterator[tuple[Tensors, ...]]:
        """Take the steps, and give each one's `Step` as a tuple of tensors on the device."""
        named, optimizer = dict(self.model.named()), self.optimizer

        def grads() -> Tensors:
            return _copy({n: weight.grad for n, weight in named.items() if weight.grad is not None})

        @self.backend.step
        def step(supplied: Tensors) -> tuple[Tensors, ...]:
            for share in (0.25, 0.75) if self.trial.guarded else (1,):
                (self.model(supplied) * share).backward()
            before = grads()
            optimizer.step()
            after = grads()
            optimizer.zero_grad()
            states = {name: optimizer.state[named[name]] for name in supplied}
            remainders = {n: s[REMAINDER.name] for n, s in states.items() if REMAINDER.name in s}
            return _copy(named), _copy(remainders), before, after

        loader = partial(_as_batches, gradients)
        for supplied in self.backend.batches(loader, len(gradients), sharded=True):
            yield step(supplied)

    def record(self, gradients: Sequence[Tensors], notes: Notes) -> None:
        def keep(*parts: Tensors) -> None:
            notes.steps.append(Step(*map(_copy, parts)))

        for parts in self.steps(gradients):
            self.backend.on_host(keep, *parts)
            self.after_first_step = self.after_first_step or self.state()


def _copy(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _gradients(backend: Backend, trial: Trial) -> list[Tensors]:
    return [trial.gradients(step, backend.rank) for step in range(STEPS)]


def observe(backend: Backend, trial: Trial) -> Notes:
    """Take all the steps, and unless the trial is guarded, save the state on the way."""
    run, gradients, notes = _Run(backend, trial), _gradients(backend, trial), Notes()
    notes.layouts.append(run.layout())
    if trial.guarded or not backend.capabilities.numbers:
        run.record(gradients, notes)
    else:
        run.record(gradients[:_SAVED_AFTER], notes)
        saved, state = io.BytesIO(), map_tensors(backend.to_host, run.optimizer.state_dict())
        torch.save([run.weights(), state], saved)
        run.record(gradients[_SAVED_AFTER:], notes)
        notes.saved, notes.final_state = saved.getvalue(), run.state_on_host()
    early = run.after_first_step
    notes.replaced = [key for key, value in run.state().items() if value is not early.get(key)]
    notes.layouts.append(run.layout())
    return notes


def resume(backend: Backend, trial: Trial, saved: Sequence[bytes]) -> Notes:
    """Finish the run that `observe` saved, in a new model and optimizer."""
    weights, state = torch.load(io.BytesIO(saved[backend.rank]), weights_only=True)
    run, notes = _Run(backend, trial, weights), Notes()
    run.optimizer.load_state_dict(state)
    run.record(_gradients(backend, trial)[_SAVED_AFTER:], notes)
    notes.final_state = run.state_on_host()
    return notes


def follow_own_rule(backend: Backend, trial: Trial) -> list[Tensors]:
    """The weights after each step of plain torch in float64, without `backend`."""
    weights = {name: weight.double() for name, weight in trial.weights().items()}
    run = _Run(Backend(), trial, weights, fused=False)
    return [parts[0] for parts in run.steps([trial.mean_gradients(n) for n in range(STEPS)])]


def count_graphs(backend: Any, trial: Trial) -> dict[str, int]:
    """How far each of the backend's counters rose once the run had warmed up."""
    steps = _Run(backend, trial).steps(_gradients(backend, trial))
    counts = [backend.inspector.graph_counts() for _ in steps]
    # Replicas may share counters, so the last step only holds back those that are ahead.
    first, last = counts[_WARM_UP - 1], counts[-2]
    return {name: count - first.get(name, 0) for name, count in last.items()}


def find_frozen(backend: Any, trial: Trial) -> list[str]:
    """What changes from step to step on the CPU, but not in the graph that `backend` lowers."""
    gradients = _gradients(backend, trial)
    plain = _Run(Backend(), trial, fused=False)
    start = plain.state_on_host() | plain.weights()
    plain.record(gradients, Notes())
    end = plain.state_on_host() | plain.weights()
    changing = [key for key in end if key not in start or not torch.equal(start[key], end[key])]

    _Run(backend, trial).record(gradients[:1], Notes())
    carried = backend.inspector.lowering.carried
    frozen = [] if "optimizer.updates" in carried else ["the count of updates"]
    for key in changing:
        name, _, slot = key.partition(".")
        index = list(trial.parameters).index(name)
        if (f"optimizer.state.{index}.{slot}" if slot else f"model.values.{index}") not in carried:
            frozen.append(key)
    return frozen + ["a tensor from the host"] * backend.inspector.lowering.frozen
