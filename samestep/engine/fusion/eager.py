"""Runs a rule on an eager device without a kernel: for tiny models, or where none can be built."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import itemgetter

import torch
from torch import Tensor

from samestep.distributed.buckets import into_buckets, join, split_like
from samestep.engine.fusion.audit import AuditedParamSet
from samestep.engine.rules.decision import StepDecision
from samestep.engine.rules.hyperparameters import DeviceOptions
from samestep.engine.rules.param_sets import Grads, those_present
from samestep.engine.rules.rule import Rule, State, run_rule
from samestep.state.slots import MASK, STEP

# In elements, for a CPU and for an accelerator. A CPU wants its temporaries to stay in cache.
_SMALL = {True: 1 << 14, False: 1 << 18}  # copying so few costs less than a call
_SLICE = {True: 1 << 18, False: 1 << 24}  # the most that a rule sees at once
_Member = tuple[int, Tensor, Tensor, list[Tensor]]  # a size, and what `_pieces` gives


class EagerParamSet(AuditedParamSet):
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
        super().__init__(params, states, sparse_names)

    def apply(
        self, rule: Rule, grads: Grads, options: DeviceOptions, decision: StepDecision
    ) -> None:
        if not (rule := self.audited(rule, options)).elementwise:
            super().apply(rule, grads, options, decision)
            return
        for step, grad, (weight, *slots) in self._pieces(grads):
            state = dict(zip(self._names, slots, strict=True), step=step)
            run_rule(rule, weight, grad, state, options.named, decision, self.sparse_names)

    def count(self, grads: Grads, decision: StepDecision) -> None:
        if len(those_present(grads)) < len(grads):
            super().count(grads, decision)
        else:
            decision.advance(self._steps)

    def _placement(self) -> list[object]:
        layouts = map(Tensor.is_contiguous, self.tensors)
        return [*super()._placement(), *map(Tensor.data_ptr, self.tensors), *layouts]

    @cached_property
    def _flat_rows(self) -> list[list[Tensor] | None]:
        """Flat views of each weight and its slots, if they are contiguous and of one shape."""
        return [
            [tensor.detach().view(-1) for tensor in row]
            if all(tensor.shape == row[0].shape and tensor.is_contiguous() for tensor in row)
            else None
            for row in zip(self.params, *map(self.slots.__getitem__, self._names), strict=True)
        ]

    def _pieces(self, grads: Grads) -> Iterator[tuple[Tensor, Tensor, Sequence[Tensor]]]:
        """The count of steps, the gradient, and the weight and slots, for each call of the rule."""
        on_cpu = self._steps.is_cpu
        counts = self._steps.tolist() if on_cpu else [None] * len(grads)
        small: dict[int | None, list[_Member]] = defaultdict(list)
        members = zip(self.params, self.states, counts, grads, self._flat_rows, strict=True)
        for param, state, count, grad, row in members:
            if grad is None:
                continue
            step = state[STEP.name]
            if row is None or grad.shape != param.shape:
                yield step, grad, [param, *map(state.__getitem__, self._names)]
            elif (size := param.numel()) <= _SMALL[on_cpu]:
                small[count].append((size, step, grad, row))
            else:
                slices = (flat.split(_SLICE[on_cpu]) for flat in (grad.ravel(), *row))
                yield from ((step, first, rest) for first, *rest in zip(*slices, strict=True))
        for alike in small.values():
            for run in into_buckets(alike, itemgetter(0), len, _SLICE[on_cpu]):
                yield from self._joined(run)

    def _joined(self, members: list[_Member]) -> Iterator[tuple[Tensor, Tensor, Sequence[Tensor]]]:
        sizes, steps, grads, rows = zip(*members, strict=True)
        step, columns = steps[0], list(zip(*rows, strict=True))
        if not step.is_cpu:  # the host cannot see whether the counts are equal
            step = torch.cat(list(map(Tensor.expand, steps, sizes)))
        joined = list(map(torch.cat, columns))
        yield step, torch._utils._flatten_dense_tensors(grads), joined  # noqa: SLF001
        for name, column, flat in zip(["", *self._names], columns, joined, strict=True):
            if name != MASK.name:
                torch._foreach_copy_(column, flat.split_with_sizes(sizes))
