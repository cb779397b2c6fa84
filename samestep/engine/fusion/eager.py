"""Runs a rule on an eager device without a kernel: in tiny jobs, and wherever there can be none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from samestep.distributed.buckets import into_buckets, join, split_like
from samestep.engine.decision import StepDecision
from samestep.engine.hyperparameters import DeviceOptions
from samestep.engine.param_sets import Grads, ParamSet
from samestep.engine.rules import Rule, State, run_rule
from samestep.state.slots import MASK, STEP

# In entries, for a CPU and for an accelerator. A CPU wants its temporaries to stay in cache.
_SMALL = {True: 1 << 14, False: 1 << 18}  # copying so few costs less than a call
_SLICE = {True: 1 << 18, False: 1 << 24}  # the most that a rule sees at once


class EagerParamSet(ParamSet):
    """Gives `ParamSet`'s results, with an elementwise rule called on pieces of a good size."""

    may_overlap = False

    def __init__(
        self, params: Sequence[Tensor], states: Sequence[State], sparse_names: frozenset[str]
    ) -> None:
        # The counts become views of one vector, which one operation advances.
        counts = [state[STEP.name] for state in states]
        self._steps = join(counts).clone()
        for count, view in zip(counts, split_like(self._steps, counts), strict=True):
            count.data = view
        self.slots = {name: [state[name] for state in states] for name in sorted(states[0])}
        self.tensors = [*chain.from_iterable(self.slots.values()), *params]
        self._names = [name for name in self.slots if name != STEP.name]
        self._alike = [
            all(state[name].shape == param.shape for name in self._names)
            for param, state in zip(params, states, strict=True)
        ]
        super().__init__(params, states, sparse_names)

    def apply(
        self, rule: Rule, grads: Grads, options: DeviceOptions, decision: StepDecision
    ) -> None:
        if not rule.elementwise:
            super().apply(rule, grads, options, decision)
            return
        for step, (weight, grad, *slots) in self._pieces(grads):
            state = dict(zip(self._names, slots, strict=True), step=step)
            run_rule(rule, weight, grad, state, options.named, decision, self.sparse_names)

    def count(self, grads: Grads, decision: StepDecision) -> None:
        if [grad for grad in grads if grad is None]:
            super().count(grads, decision)
        else:
            decision.advance(self._steps)

    def _placement(self) -> list[object]:
        return [*super()._placement(), *map(Tensor.data_ptr, self.tensors)]

    def _pieces(self, grads: Grads) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
        """The count of steps, and the weight, gradient and slots, for each call of the rule."""
        on_cpu, steps = self._steps.is_cpu, self.slots[STEP.name]
        counts = self._steps.tolist() if on_cpu else [None] * len(grads)
        columns: list[Any] = [self.params, grads, *map(self.slots.__getitem__, self._names)]
        small, sizes = defaultdict(list), list(map(Tensor.numel, self.params))
        for place, grad in enumerate(grads):
            if grad is None:
                continue
            alike = self._alike[place] and grad.shape == self.params[place].shape
            if alike and sizes[place] <= _SMALL[on_cpu]:
                small[counts[place]].append(place)
                continue
            row = [column[place] for column in columns]
            if alike and all(map(Tensor.is_contiguous, row)):
                slices = (it.view(-1).split(_SLICE[on_cpu]) for it in row)
                yield from ((steps[place], piece) for piece in zip(*slices, strict=True))
            else:
                yield steps[place], row
        for places in small.values():
            for run in into_buckets(places, sizes.__getitem__, type, _SLICE[on_cpu]):
                if len(run) > 1:
                    yield from self._joined(*([it[n] for n in run] for it in (steps, *columns)))
                else:
                    yield steps[run[0]], [column[run[0]] for column in columns]

    def _joined(
        self, steps: list[Tensor], *columns: list[Tensor]
    ) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
        weights, step = columns[0], steps[0]
        if not step.is_cpu:  # the host cannot see whether the counts are equal
            step = torch.cat([n.expand(w.numel()) for n, w in zip(steps, weights, strict=True)])
        joined = [torch._utils._flatten_dense_tensors(column) for column in columns]  # noqa: SLF001
        yield step, joined
        for name, column, flat in zip(["", None, *self._names], columns, joined, strict=True):
            if name not in (None, MASK.name):
                torch._foreach_copy_(column, torch._utils._unflatten_dense_tensors(flat, column))  # noqa: SLF001
