"""Runs a rule for all parameters of a set in one call of its kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

from torch import Tensor

from samestep._warnings import warn
from samestep.engine.decision import StepDecision
from samestep.engine.fusion.eager import EagerParamSet
from samestep.engine.fusion.kernel import Columns, Parts
from samestep.engine.fusion.kernels import Kernels
from samestep.engine.fusion.native import give_up
from samestep.engine.fusion.outside import outside_values
from samestep.engine.fusion.survey import are_strided, fingerprint
from samestep.engine.hyperparameters import DeviceOptions
from samestep.engine.param_sets import DenseGrads, Grads, those_present
from samestep.engine.rules import OptionLayout, Options, Rule, State, run_rule
from samestep.state.errors import some
from samestep.state.slots import Slot

_MOST_VERSIONS = 8  # of one rule's code. More would spend the run on compiling


@dataclass(frozen=True)
class _Update:
    """`run_rule` as a function of tensors alone: the slots, the options, and the decision."""

    rule: Rule
    layout: OptionLayout
    slot_names: tuple[str, ...]
    sparse_names: frozenset[str]
    decided: tuple[bool, ...]
    outside: tuple[Hashable, ...]

    def __call__(self, weight: Tensor, grad: Tensor, *others: Tensor) -> None:
        state = dict(zip(self.slot_names, others, strict=False))
        scalars = iter(others[len(state) :])
        decision = StepDecision(*(next(scalars) if made else None for made in self.decided))
        options = Options(self.layout, list(scalars))
        run_rule(self.rule, weight, grad, state, options, decision, self.sparse_names)

    def __str__(self) -> str:
        return getattr(self.rule.function, "__qualname__", "A rule")


class FusedParamSet(EagerParamSet):
    """Gives `ParamSet`'s results, on a device that `has_kernels`.

    Args:
        required: a rule that could be compiled but is not raises an error, and no mere warning.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        states: Sequence[State],
        sparse_names: frozenset[str],
        declared: Mapping[str, Slot],
        required: bool,
    ) -> None:
        super().__init__(params, states, sparse_names)
        self._required, self._device = required, params[0].device
        self.fused = required or None
        shapes = [declared[name].shape for name in self.slots]
        vectors = (True, True, *(shape != () for shape in shapes))
        self._common, self._own = Kernels(vectors, required), Kernels(vectors, required, True)
        self._versions: dict[str, set[Hashable]] = defaultdict(set)
        self._flat = all(
            declared[name].shape in (None, ())
            or all(it.shape == param.shape for it, param in zip(column, params, strict=True))
            for name, column in self.slots.items()
        )

    def gradients(self) -> list[Tensor | None]:
        grads = super().gradients()
        return DenseGrads(grads) if are_strided(grads) else grads

    def apply(
        self, rule: Rule, grads: Grads, options: DeviceOptions, decision: StepDecision
    ) -> None:
        update, columns, shared = self._call(rule, grads, options, decision)
        if not columns[0]:
            return
        if self._flat and (rule.elementwise or rule.any_shape):
            kernels = self._kernels_for(update)
            if kernels and kernels.run(update, columns, shared) is not None:
                return
        elif self._required:
            shapes = some(dict.fromkeys(tuple(param.shape) for param in self.params))
            message = f"{update} needs each tensor as it is, so it runs unfused on shapes {shapes}."
            warn(message)
        super().apply(rule, grads, options, decision)

    def on_parts(
        self, rule: Rule, grads: Grads, options: DeviceOptions, decision: StepDecision
    ) -> Callable[[Parts], None] | None:
        """What does `apply` on all ranks together, with norms of the wholes, if a kernel can."""
        update, columns, shared = self._call(rule, grads, options, decision)
        kernels = self._kernels_for(update)
        if kernels is None or (kernel := kernels.get(update, columns, shared)) is None:
            return None

        def run(parts: Parts) -> None:
            if kernel(columns, shared, parts)[1]:
                raise RuntimeError(
                    "A part of the sharded state has gaps or another dtype. Put in its place a "
                    "contiguous tensor like the one that was there."
                )

        return run

    def _kernels_for(self, update: _Update) -> Kernels | None:
        if not update.layout.is_frozen:
            give_up(f"{update} has an option that is a dict, a set or a nested list.", False)
            return None
        if not update.outside:
            return self._common
        versions = self._versions[str(update)]
        if len(versions) <= _MOST_VERSIONS:
            versions.add((update.rule, update.outside))
            return self._own
        cause = "is made anew for each step, or reads a Python value that keeps changing"
        give_up(f"{update} {cause}. Make that value an option.", required=False)
        return None

    def _call(
        self, rule: Rule, grads: Grads, options: DeviceOptions, decision: StepDecision
    ) -> tuple[_Update, Columns, list[Tensor]]:
        decided = tuple(part is not None for part in decision)
        names, outside = tuple(self.slots), outside_values(rule.function)
        update = _Update(rule, options.layout, names, self.sparse_names, decided, outside)
        present = those_present(grads)
        columns = [list(self.params), *self.slots.values()]
        if len(present) < len(grads):
            chosen = [grad is not None for grad in grads]
            columns = [list(compress(column, chosen)) for column in columns]
        scalars = (*(part for part in decision if part is not None), *options.scalars)
        return update, [columns[0], present, *columns[1:]], [it.to(self._device) for it in scalars]

    def _placement(self) -> list[object]:
        return [fingerprint(self.tensors)]
