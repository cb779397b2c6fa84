"""Runs a program on an optimizer's real weights and slots, through the engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from samestep.engine.optimizer import Optimizer
from samestep.engine.rules.decision import StepDecision
from samestep.engine.rules.param_sets import ParamSetStep
from samestep.engine.rules.rule import Rule, State, commit, exact_weight, pruned, run_rule
from samestep.porting.capture.layouts import GRAD, WEIGHT
from samestep.porting.ir.graph import Key, Node
from samestep.porting.ir.routines import dtype_of
from samestep.porting.lowering.program import ParamRule, Program


def run(
    optimizer: Optimizer,
    places: Mapping[Tensor, int],
    program: Program,
    numbers: Mapping[Node | Key, float | Tensor],
    sets: Sequence[ParamSetStep],
) -> None:
    """First what parameters share, then each one's rule, and last the shared slots.

    Args:
        numbers: the program's uploads, and the options that it reads on the device.
        sets: the parameters that have gradients, if it is a step.
    """
    params, store = list(places), optimizer.state_store
    read = reader(optimizer, params, program, numbers, sets)
    shared = program.shared_values(read, store.counter.device)
    for step in sets:
        parts = [program.parts.get(places[param]) for param in step.params]
        first = parts[0]
        if first and parts.count(first) == len(parts) and all(it.is_scalar for it in first.takes):
            taken = {f"shared{n}": shared[it] for n, it in enumerate(first.takes)}
            step.run(first.rule, None, **taken)
        elif any(parts):
            step.run(_each_in_turn(parts, shared))
    decision = StepDecision(proceed=sets[0].proceed if sets else None)
    for place in program.parts.keys() - program.capture.present:  # changed without a gradient
        param = params[place]
        if param in store:
            sparse = frozenset(name for name, it in store.slots[param].items() if it.sparse)
            rule, grad = _each_in_turn([program.parts[place]], shared), param.new_zeros(())
            options: Any = None
            run_rule(rule, param, grad, optimizer.state[param], options, decision, sparse)
    writes = [(store.shared[name], shared[it]) for name, it in program.shared_writes.items()]
    grads = ((params[place].grad, it) for place, it in program.grad_writes.items())
    writes += [(grad, shared[it]) for grad, it in grads if grad is not None]
    commit(writes, decision.proceed)


def held_value(
    optimizer: Optimizer, params: Sequence[Tensor], program: Program, key: Key
) -> Tensor:
    """A slot, or a weight in working precision."""
    if key.owner.level != "param":
        return optimizer.state_store.shared[program.name(key)]
    param = params[key.owner.number]
    state = optimizer.state.get(param, {})
    return exact_weight(param.detach(), state) if key.path == WEIGHT else state[program.name(key)]


def reader(
    optimizer: Optimizer,
    params: Sequence[Tensor],
    program: Program,
    numbers: Mapping[Node | Key, float | Tensor],
    sets: Sequence[ParamSetStep],
) -> Callable[[Node], Tensor]:
    """Gives a program's leaves and uploads, for the same arguments as `run`."""
    backend, dtype = optimizer.step_config.backend, dtype_of(float, program.float64)
    plain = {key: float(it) for key, it in numbers.items() if not isinstance(it, Tensor)}
    scalars = dict(zip(plain, backend.scalars(list(plain.values()), dtype), strict=True))
    for key, value in numbers.items():
        if isinstance(value, Tensor):
            value = value.detach().to(optimizer.state_store.counter.device, dtype)
            scalars[key] = value.reshape(())
    step_of = {param: step for step in sets for param in step.params}

    @functools.cache
    def gradients(step: ParamSetStep) -> dict[Tensor, Tensor]:
        return dict(zip(step.params, step.gradients(), strict=True))

    def read(node: Node) -> Tensor:
        if node in scalars:
            return scalars[node].to(dtype_of(node.kind, program.float64))
        key = node.args[0]
        if key in scalars:
            return scalars[key]
        if key.path == GRAD and key.owner.level == "param":
            param = params[key.owner.number]
            return pruned(gradients(step_of[param])[param], optimizer.state[param])
        return held_value(optimizer, params, program, key)

    return read


def _each_in_turn(parts: Sequence[ParamRule | None], shared: Mapping[Node, Tensor]) -> Rule:
    """A rule for parameters that take different shared values, or ones that are no numbers."""
    remaining = iter(parts)

    def ported_step(weight: Tensor, grad: Tensor, state: State, options: Any) -> Any:
        if (part := next(remaining)) is None:
            return None, {}
        function: Any = part.rule.function
        return function.given(lambda place: shared[part.takes[place]], weight, grad, state)

    ported_step.__qualname__ = "A port whose parameters take different shared values"
    return Rule(ported_step)
