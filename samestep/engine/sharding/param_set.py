"""Runs a rule where each rank has only its part of the state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from samestep.distributed.collectives import has_all_to_all
from samestep.engine.fusion.audit import AuditedParamSet
from samestep.engine.fusion.kernel import Parts
from samestep.engine.fusion.param_set import FusedParamSet
from samestep.engine.rules.decision import StepDecision
from samestep.engine.rules.hyperparameters import DeviceOptions
from samestep.engine.rules.param_sets import Grads, ParamSet
from samestep.engine.rules.rule import Rule, State, run_rule
from samestep.engine.sharding import owners
from samestep.engine.sharding.shards import Shards
from samestep.state.slots import MASK, STEP

_KEPT = (STEP.name, MASK.name)  # which no rule writes


class ShardedParamSet(AuditedParamSet):
    """Gives `ParamSet`'s results. The weights are whole again at the next `Shards.publish`.

    Args:
        rule: what `rule_for` gave. Any other may close over tensors that all ranks must gather.
        alike: all slots but the step have the shape of their parameter.
        overlapping: the parameters may share memory, so each must see the last one's update.
        make: gives the set that runs an elementwise rule on the parts.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        states: Sequence[State],
        sparse_names: frozenset[str],
        *,
        shards: Shards,
        rule: Rule,
        alike: bool,
        overlapping: bool,
        make: Callable[[list[Tensor]], ParamSet],
    ) -> None:
        self._shards, self._rule, self._alike, self._overlapping = shards, rule, alike, overlapping
        super().__init__(params, states, sparse_names)
        self._weights = list(map(self._working_part, params))
        self._on_parts = make(self._weights)
        self.fused = self._on_parts.fused

    def is_current(self) -> bool:
        return super().is_current() and self._on_parts.is_current()

    def apply(
        self, rule: Rule, grads: Grads, options: DeviceOptions, decision: StepDecision
    ) -> None:
        shards = self._shards
        present = {place: grad for place, grad in enumerate(grads) if grad is not None}
        is_own, rule = rule == self._rule, self.tried(rule, options)
        if rule.elementwise and self._alike:
            run = self._by_parts
        elif is_own and not (rule.elementwise or rule.any_shape) and self._can_deal(rule, options):
            run = self._by_owners
        elif is_own and rule.any_shape and self._alike and options.layout.is_frozen:
            run = self._by_kernel
        else:
            run = self._by_splits
        for batch in [dict([it]) for it in present.items()] if self._overlapping else [present]:
            shards.settle()
            for place in batch:  # torch skips the copy of a view to itself
                self._weights[place].copy_(shards.latest_part(self.params[place]))
            run(rule, batch, options, decision)
            for place in batch:
                shards.updated(self.params[place], self._weights[place])
            if shards.watched or self._overlapping:
                shards.publish()

    def count(self, grads: Grads, decision: StepDecision) -> None:
        self._on_parts.count(grads, decision)

    def _can_deal(self, rule: Rule, options: DeviceOptions) -> bool:
        """Owners with one seed would draw the same noise, where splits draw as one rank does."""
        pairs = {p.shape: (p, state) for p, state in zip(self.params, self.states, strict=True)}
        cases = ((shape, self._shards.whole_state(*pair)) for shape, pair in pairs.items())
        return not self.draws(rule, options, cases) and has_all_to_all(self._shards.group)

    def _working_part(self, param: Tensor) -> Tensor:
        """This rank's part where it lies, if kernels can update it there, or room for a copy."""
        division = self._shards.division
        shard, length = division.shard(param.shape), division.length(param.numel())
        if self._shards.is_addressable(param) and param.is_contiguous() and not self._overlapping:
            part = param.detach().view(-1)[shard.start : shard.stop]
            if len(part) == length and part.data_ptr() % 16 == 0:
                return part
        return param.new_zeros(length)

    def _placement(self) -> list[object]:
        viewed = filter(self._shards.is_addressable, self.params)
        return [*super()._placement(), *((it.data_ptr(), it.stride()) for it in viewed)]

    def _by_parts(
        self, rule: Rule, grads: dict[int, Tensor], options: DeviceOptions, decision: StepDecision
    ) -> None:
        parts = {place: self._shards.part(grad) for place, grad in grads.items()}
        spread = list(map(parts.get, range(len(self.params))))
        self._on_parts.apply(rule, spread, options, decision)

    def _by_kernel(
        self, rule: Rule, grads: dict[int, Tensor], options: DeviceOptions, decision: StepDecision
    ) -> None:
        """One exchange serves the norms of all parameters, where splits need one for each norm."""
        shards, first, run = self._shards, self.params[0], None
        if grads and isinstance(self._on_parts, FusedParamSet):
            parts = {n: shards.part(it).contiguous().resolve_neg() for n, it in grads.items()}
            spread = list(map(parts.get, range(len(self.params))))
            run = self._on_parts.on_parts(rule, spread, options, decision)
        kind = type(first), first.dtype, self._overlapping, *self.states[0]
        case = rule, options.layout, kind, *(it is None for it in decision)
        # A rule whose operations keep changing loses its kernel later, on all ranks at once.
        if not (grads and shards.holds_everywhere(case, run is not None)) or run is None:
            self._by_splits(rule, grads, options, decision)
            return
        spans = [shards.division.shard(self.params[place].shape) for place in grads]
        counts = [self.params[place].numel() for place in grads]
        gather = partial(shards.group.all_gather, name="the parts' sums")
        run(Parts([it.stop - it.start for it in spans], counts, gather))

    def _by_splits(
        self, rule: Rule, grads: dict[int, Tensor], options: DeviceOptions, decision: StepDecision
    ) -> None:
        for place, grad in grads.items():
            weight, state = self._split(place)
            grad = self._shards.temporary(self._shards.part(grad), grad.shape)
            run_rule(rule, weight, grad, state, options.named, decision, self.sparse_names)
            self._shards.settle()

    def _by_owners(
        self, rule: Rule, grads: dict[int, Tensor], options: DeviceOptions, decision: StepDecision
    ) -> None:
        shards, places = self._shards, list(grads)
        names = list(self.states[0])
        written = [name for name in names if name not in _KEPT]
        sizes = [grad.numel() * grad.element_size() for grad in grads.values()]
        if any(shards.is_updated(self.params[place]) for place in places):
            shards.publish()  # an owner reads its own copy of the weights
        for dealt in owners.rounds(sizes, shards.division.ranks):
            hands = [[places[item] for item in hand] for hand in dealt]
            split = {place: self._split(place) for hand in hands for place in hand}
            inputs = {
                p: [grads[p], *map(state.__getitem__, names)] for p, (_, state) in split.items()
            }
            outputs = {p: [w, *map(state.__getitem__, written)] for p, (w, state) in split.items()}
            wholes, results = iter(owners.to_owners(shards, _by_hand(inputs, hands))), []
            for place in hands[shards.division.rank]:
                weight, grad = self.params[place].detach().clone(), next(wholes)
                state = dict(zip(names, wholes, strict=False))
                run_rule(rule, weight, grad, state, options.named, decision, self.sparse_names)
                results += [weight, *(state[name] for name in written)]
            owners.from_owners(shards, _by_hand(outputs, hands), results)

    def _split(self, place: int) -> tuple[Tensor, dict[str, Tensor]]:
        shards, param = self._shards, self.params[place]
        weight = shards.lasting(self._weights[place], param.shape)
        return weight, shards.whole_state(param, self.states[place])


def _by_hand(tensors: dict[int, list[Tensor]], hands: list[list[int]]) -> list[list[Tensor]]:
    return [[tensor for place in hand for tensor in tensors[place]] for hand in hands]
