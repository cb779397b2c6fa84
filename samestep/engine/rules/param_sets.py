"""`ParamSet`, parameters that are updated together, and `ParamSetStep`, a set within one step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from samestep._errors import abbreviate
from samestep.backends.base import Backend
from samestep.engine.rules.decision import StepDecision
from samestep.engine.rules.hyperparameters import DeviceOptions
from samestep.engine.rules.rule import (
    Options,
    Rule,
    RuleFunction,
    State,
    commit,
    evaluate,
    masked_writes,
    name_of_rule,
    run_rule,
)
from samestep.engine.rules.sparse_grads import Excerpt, SparseGrads, WithZeroGradient
from samestep.state.lazy_fill import is_lazy_fill
from samestep.state.slots import MASK, REMAINDER, STEP
from samestep.state.store import is_frozen

Grads = Sequence[Tensor | None]
_gradient = attrgetter("grad")


class DenseGrads(list[Any]):
    """Gradients of which none is absent or sparse. Knowing that spares passes over them."""


def those_present(grads: Grads) -> list[Tensor]:
    return grads if isinstance(grads, DenseGrads) else [g for g in grads if g is not None]


class ParamSet:
    """Parameters of one dtype and device, with the same slots, over which rules run together.

    `grads` has an entry for each parameter, and None skips that parameter.
    """

    fused: bool | None = False  # True to compile or fail, and None to compile if possible
    may_overlap = True  # its tensors may share memory
    has_flat_shards = False  # its parameters are FSDP1's flat shards

    def __init__(
        self, params: Sequence[Tensor], states: Sequence[State], sparse_names: frozenset[str]
    ) -> None:
        self.params, self.states, self.sparse_names = params, states, sparse_names
        self._known = self._placement()

    def is_current(self) -> bool:
        """Whether none of its tensors has been moved, cast or reshaped."""
        return self._placement() == self._known

    def gradients(self) -> list[Tensor | None]:
        return list(map(_gradient, self.params))

    def audited(self, rule: Rule, options: DeviceOptions) -> Rule:
        """`rule`, with `elementwise` and `any_shape` kept only if they are true in this step."""
        return Rule(rule.function)

    def apply(
        self, rule: Rule, grads: Grads, options: DeviceOptions, decision: StepDecision
    ) -> None:
        """Update the weights and the state."""
        if self.has_flat_shards and not self.audited(rule, options).elementwise:
            raise ValueError(
                f"{name_of_rule(rule.function)} is not `elementwise`, and "
                "FullyShardedDataParallel gives it flat shards. Shard with `fully_shard` instead."
            )
        for param, grad, state in zip(self.params, grads, self.states, strict=True):
            if grad is not None:
                run_rule(rule, param, grad, state, options.named, decision, self.sparse_names)

    def count(self, grads: Grads, decision: StepDecision) -> None:
        """Advance the step counters."""
        for grad, state in zip(grads, self.states, strict=True):
            if grad is not None:
                decision.advance(state[STEP.name])

    def _placement(self) -> list[object]:
        return list(map(attrgetter("dtype", "device", "shape"), self.params))


class PartlyFrozenSet(ParamSet):
    """A set in which frozen parameters have lazy state. `make` builds a set for the others.

    The frozen ones stay members because all ranks need the same sets, whatever is lazy on each.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        states: Sequence[State],
        sparse_names: frozenset[str],
        make: Callable[[list[Tensor]], ParamSet],
    ) -> None:
        self.params, self.states, self.sparse_names = params, states, sparse_names
        lazy = [any(map(is_lazy_fill, state.values())) for state in states]
        real = [not is_lazy for is_lazy in lazy]
        self._frozen = ParamSet([*compress(params, lazy)], [*compress(states, lazy)], sparse_names)
        self._subsets = [(self._frozen, lazy)]
        if any(real):
            self._subsets.append((make([*compress(params, real)]), real))
        last = self._subsets[-1][0]
        self.fused, self.may_overlap = last.fused, last.may_overlap

    def is_current(self) -> bool:
        still_frozen = all(map(is_frozen, self._frozen.params))
        return still_frozen and all(subset.is_current() for subset, _ in self._subsets)

    def audited(self, rule: Rule, options: DeviceOptions) -> Rule:
        return self._subsets[-1][0].audited(rule, options)

    def apply(
        self, rule: Rule, grads: Grads, options: DeviceOptions, decision: StepDecision
    ) -> None:
        for subset, chosen in self._subsets:
            subset.apply(rule, list(compress(grads, chosen)), options, decision)

    def count(self, grads: Grads, decision: StepDecision) -> None:
        for subset, chosen in self._subsets:
            subset.count(list(compress(grads, chosen)), decision)


@dataclass
class SetInputs:
    """A set, with its rule and this step's options and gradients."""

    members: ParamSet
    rule: Rule
    options: DeviceOptions
    grads: list[Tensor | None]
    states: Sequence[State]  # the set's, as whole tensors

    @property
    def device(self) -> torch.device:
        return self.members.params[0].device


class ParamSetStep:
    """Parameters of one group, rule, dtype and device, in a step that gives each a gradient.
    Only the engine makes one.

    Whatever they write is masked, and undone if the step is skipped.

    Attributes:
        backend: the optimizer's.
        rule: what `rule_for` gave for these parameters.
        options: their group's, as a rule sees them.
        proceed: None, or a 0-dim tensor that is False if this step is being skipped.
        fused: True to compile or fail, None to compile if possible, and False not to.
    """

    def __init__(self, inputs: SetInputs, decision: StepDecision, backend: Backend) -> None:
        self._inputs, self._decision = inputs, decision.to(inputs.device)
        self.backend, self.rule, self.proceed = backend, inputs.rule, self._decision.proceed
        self.options: Options = inputs.options.named
        self.fused = inputs.members.fused

    @cached_property
    def params(self) -> list[Tensor]:
        """The parameters."""
        return list(compress(self._inputs.members.params, self._present))

    @cached_property
    def states(self) -> list[State]:
        """Each parameter's slots."""
        return list(compress(self._inputs.states, self._present))

    def gradients(self) -> list[Tensor]:
        """Each parameter's gradient in working precision, unscaled and clipped. Modify none."""
        return [self._decision.scaled(grad) for grad in those_present(self._inputs.grads)]

    def run(
        self, rule: Rule, grads: Sequence[Tensor] | SparseGrads | None = None, **numbers: Tensor
    ) -> None:
        """Apply `rule` to every parameter, fused where it can be.

        Args:
            grads: what it gets in place of `gradients()`.
            numbers: 0-dim tensors that it gets as further options.
        """
        inputs, decision, spread = self._inputs, self._decision, self._inputs.grads
        options = inputs.options.extended(numbers)
        if isinstance(grads, SparseGrads):
            if grads.are_few(self.params) and self._can_run_sparsely(rule, options):
                self._run_sparsely(rule, grads, options)
                return
            grads = grads.dense(self.params)
        if grads is not None:
            given, wanted = [g.shape for g in grads], [param.shape for param in self.params]
            if given != wanted:
                raise RuntimeError(
                    "In place of the gradients, there must be one tensor for each of `params`, in "
                    f"its shape: {abbreviate(map(tuple, wanted))}, and not "
                    f"{abbreviate(map(tuple, given))}."
                )
            remaining, decision = iter(grads), StepDecision(proceed=self.proceed)
            spread = [next(remaining) if present else None for present in self._present]
        inputs.members.apply(rule, spread, options, decision)

    def evaluate(self, function: RuleFunction) -> Iterator[Tensor]:
        """Call `function` as a rule for one parameter at a time, and give its first result.

        That result is any tensor in the weight's shape. The slots change, but the weight does not.
        """
        inputs, rule = self._inputs, Rule(function)
        arguments = self.options, self._decision, inputs.members.sparse_names
        grads = those_present(inputs.grads)
        for param, grad, state in zip(self.params, grads, self.states, strict=True):
            result, writes = evaluate(rule, param, grad, state, *arguments)
            if result is None:
                raise RuntimeError("`evaluate` needs a result. To change only slots, use `run`.")
            if writes and any(result is tensor for tensor in state.values()):
                result = result.clone()
            commit(writes, self.proceed)
            yield result

    def commit(self, state: State, changes: Mapping[str, Tensor]) -> None:
        """Copy `changes` into one of `states`, or into the optimizer's shared slots."""
        sparse_names = self._inputs.members.sparse_names
        commit(masked_writes("A step", state, changes, sparse_names), self.proceed)

    def _can_run_sparsely(self, rule: Rule, options: DeviceOptions) -> bool:
        members = self._inputs.members
        if not self.backend.capabilities.eager or members.may_overlap:
            return False
        return members.audited(rule, options).elementwise and all(
            name == STEP.name or slot.shape == param.shape
            for param, state in zip(self.params, self.states, strict=True)
            for name, slot in state.items()
        )

    def _run_sparsely(self, rule: Rule, grads: SparseGrads, options: DeviceOptions) -> None:
        """Update a copy of those elements, step everything with a zero gradient, then paste."""
        members, decision = self._inputs.members, StepDecision(proceed=self.proceed)
        grad, indices, firsts = grads.merged(self.params)
        excerpt = Excerpt(self.params, self.states, indices)
        run_rule(rule, excerpt.weight, grad, excerpt, options.named, decision, members.sparse_names)
        # Masks and remainders are corrected at each step, in case the user has written a weight.
        if not grads.rest_stays or MASK.name in excerpt or REMAINDER.name in excerpt:
            zero_grad_rule = Rule(WithZeroGradient(rule.function), elementwise=True)
            members.apply(zero_grad_rule, self._inputs.grads, options, decision)
        excerpt.write_back(firsts)

    @cached_property
    def _present(self) -> list[bool]:
        return [grad is not None for grad in self._inputs.grads]
