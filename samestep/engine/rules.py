"""What a rule is, and what running one means. Every faster path gives these results."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from samestep.state.slots import MASK, REMAINDER, STEP, is_dtensor, working_dtype

_ROW = 1024

State = Mapping[str, Tensor]
Grads = Sequence[Tensor | None]
#: The new weight (None to leave it alone), and the new value of each slot that changed.
Update = tuple[Tensor | None, dict[str, Tensor]]


@dataclass(frozen=True)
class OptionLayout:
    """All that a rule may branch on. Each layout is one graph."""

    static: tuple[tuple[str, Hashable], ...]
    numbers: tuple[tuple[str, int | None], ...]  # with the length of those that are tuples
    zeros: frozenset[str]


class Options:
    """A parameter group's hyperparameters, as a rule sees them.

    Numbers are 0-dim tensors on the device, so they can change without a new graph.
    Flags, strings and the optimizer's `static_options` are plain Python values.
    """

    def __init__(self, layout: OptionLayout, scalars: Sequence[Tensor]) -> None:
        self._layout, self._scalars = layout, tuple(scalars)
        remaining = iter(scalars)
        vars(self).update(layout.static)
        for name, length in layout.numbers:
            value = next(remaining) if length is None else [next(remaining) for _ in range(length)]
            setattr(self, name, value)

    def uses(self, name: str) -> bool:
        """Whether a number such as `weight_decay` is not zero. A rule may branch on this."""
        getattr(self, name)
        return name not in self._layout.zeros

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(key for key in vars(self) if not key.startswith("_"))
        raise AttributeError(f"There is no option {name!r}. This optimizer has: {known}.")


@dataclass(frozen=True)
class Rule:
    """One parameter's update, as a pure function of (weight, grad, state, options).

    Args:
        function: returns the new weight and a dict of new state, and modifies nothing.
        elementwise: it treats every entry alike, so it may run on a slice of a
            tensor, or on many tensors joined together.
        any_shape: it needs whole tensors (for their norms, say) but not their shapes,
            so one compiled kernel can serve them all, flattened.
    """

    function: Callable[[Tensor, Tensor, State, Options], Update]
    elementwise: bool = False
    any_shape: bool = False


class StepDecision(NamedTuple):
    """What the whole step decided before any rule ran."""

    grad_scale: Tensor | None = None  # unscales and clips every gradient
    proceed: Tensor | None = None  # False leaves every tensor as it was

    def increment(self) -> Tensor | int:
        """What this step adds to a count of steps."""
        return 1 if self.proceed is None else self.proceed.to(STEP.dtype)

    def scaled(self, grad: Tensor) -> Tensor:
        """`grad` as a rule gets it: in working precision, unscaled and clipped."""
        grad = grad.to(working_dtype(grad.dtype))
        return grad if self.grad_scale is None else grad * self.grad_scale

    def to(self, device: torch.device) -> StepDecision:
        """The same decisions, for parameters on `device`."""
        return StepDecision(*(None if part is None else part.to(device) for part in self))


def exact_weight(weight: Tensor, state: State) -> Tensor:
    """`weight` in working precision, with whatever rounding has taken from it."""
    wide = weight.to(working_dtype(weight.dtype))
    return wide + state[REMAINDER.name] if REMAINDER.name in state else wide


def norm(tensor: Tensor) -> Tensor:
    """The Euclidean norm. On a CPU, torch's own loses three digits on a large embedding."""
    # It keeps one running sum, so give it short rows, and then the rows' norms.
    while type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.numel() > 4 * _ROW:
        flat, spare = tensor.ravel(), tensor.numel() % _ROW
        rows = (flat[spare:] if spare else flat).view(-1, _ROW)
        tensor = torch.linalg.vector_norm(rows, dim=1)
        tensor = torch.cat([tensor, flat[:spare]]) if spare else tensor
    result: Tensor = torch.linalg.vector_norm(tensor)
    return result


def pruned(tensor: Tensor, state: State) -> Tensor:
    """`tensor`, with zeros wherever its parameter is pruned."""
    if MASK.name not in state:
        return tensor
    return torch.where(state[MASK.name], tensor, torch.zeros_like(tensor))


def evaluate(
    rule: Rule,
    weight: Tensor,
    grad: Tensor,
    state: State,
    options: Options,
    gate: StepDecision,
    sparse_names: frozenset[str],
) -> tuple[Tensor | None, list[tuple[Tensor, Tensor]]]:
    """Call `rule` in working precision. Returns its first result and its writes, both masked."""
    grad = pruned(gate.scaled(grad), state)
    result, new_state = rule.function(exact_weight(weight, state), grad, state, options)
    _check_results(rule, weight, state, result, new_state)
    writes = [
        (state[name], pruned(value, state) if name in sparse_names else value)
        for name, value in new_state.items()
    ]
    return None if result is None else pruned(result, state), writes


def run_rule(
    rule: Rule,
    weight: Tensor,
    grad: Tensor,
    state: State,
    options: Options,
    gate: StepDecision,
    sparse_names: frozenset[str],
) -> None:
    """Evaluate `rule`, and commit the new weight and state in place."""
    new_weight, writes = evaluate(rule, weight, grad, state, options, gate, sparse_names)
    if new_weight is not None:
        rounded = new_weight.to(weight.dtype)
        writes.append((weight, rounded))
        if REMAINDER.name in state:
            writes.append((state[REMAINDER.name], new_weight - rounded.to(new_weight.dtype)))
    commit(writes, gate.proceed)


def commit(writes: Sequence[tuple[Tensor, Tensor]], proceed: Tensor | None) -> None:
    """Copy each (target, value) at once, unless `proceed` holds False."""
    targets = {id(target) for target, _ in writes}
    values = []
    for target, value in writes:
        if proceed is not None:
            value = torch.where(proceed, value.to(target.dtype), target)
        # One slot may take another's old value, which an earlier copy would overwrite.
        values.append(value.clone() if id(value) in targets else value)
    for (target, _), value in zip(writes, values, strict=True):
        if is_dtensor(value):  # a matmul may have sharded it another way
            value = cast(Any, value).redistribute(placements=cast(Any, target).placements)
        target.copy_(value)


def _check_results(
    rule: Rule, weight: Tensor, state: State, new_weight: Tensor | None, new_state: State
) -> None:
    who = getattr(rule.function, "__qualname__", "The rule")
    for name, value in new_state.items():
        if name not in state or name == STEP.name:
            raise RuntimeError(f"{who} returned {name!r}, which its `slots` does not declare.")
        if value.shape != state[name].shape:
            raise RuntimeError(
                f"{who} returned {name!r} with shape {tuple(value.shape)}, "
                f"but declared {tuple(state[name].shape)}."
            )
    if new_weight is not None and new_weight.shape != weight.shape:
        raise RuntimeError(
            f"{who} turned a weight of shape {tuple(weight.shape)} into {tuple(new_weight.shape)}."
        )


class ParamSet:
    """Parameters of one dtype and device, with the same slots, over which rules run together.

    `grads` has an entry for each parameter, and None skips that parameter.
    """

    def __init__(
        self, params: Sequence[Tensor], states: Sequence[State], sparse_names: frozenset[str]
    ) -> None:
        self.params, self.states, self.sparse_names = params, states, sparse_names

    def apply(self, rule: Rule, grads: Grads, options: Options, gate: StepDecision) -> None:
        """Update the weights and the state."""
        for param, grad, state in zip(self.params, grads, self.states, strict=True):
            if grad is not None:
                run_rule(rule, param, grad, state, options, gate, self.sparse_names)

    def count(self, grads: Grads, gate: StepDecision) -> None:
        """Advance the step counters."""
        done = gate.increment()
        for grad, state in zip(grads, self.states, strict=True):
            if grad is not None:
                state[STEP.name].add_(done)
