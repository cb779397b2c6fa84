"""Compares a port with the original, on real numbers, before it takes a real step.

Each call starts from the original's own state, so errors do not add up and any counter can be
tried. A call is checked twice: the captured graph must give the original's results to the last few
bits, and the program that will run must stay within the rounding of its rewrites.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samestep.porting.capture.calls import GroupOptions, MethodCall
from samestep.porting.capture.instances import Instance, followed_options
from samestep.porting.capture.layouts import GRAD, LR, PHASE, RAISES, WEIGHT, layouts_of
from samestep.porting.capture.slots import step_key
from samestep.porting.ir.graph import COMPARISONS, Key, Node, TensorKind, evaluate, in_order
from samestep.porting.ir.routines import dtype_of
from samestep.porting.lowering.program import PortedRule, Program
from samestep.porting.tracing.numbers import plain
from samestep.porting.tracing.refusal import Refusal

_MINIATURE_ELEMENTS = 1 << 17  # how many may keep their true shapes
_GRADIENT_SCALES = (1.0, 0.3, 3.0, 0.01, 1.0, 30.0)
_LR_SCALES = (1.0, 0.5, 1.5)
_FAR = (1000, 100_000)  # the late step counts that are tried
# Tolerances, as shares of how far a call moves a tensor.
_CAPTURED, _REWRITTEN, _NARROW = 1e-5, 2e-3, 0.05
_CPU = torch.device("cpu")
Values = dict[Key, Any]


def miniature(params: Sequence[Tensor]) -> list[Tensor] | None:
    """Smaller shapes for a large model's parameters, with their sizes in the same order."""
    if sum(map(Tensor.numel, params)) <= _MINIATURE_ELEMENTS:
        return None
    sizes = sorted({size for param in params for size in param.shape if size > 8})
    shrunk = {size: min(size, 8 + 2 * min(index, 12)) for index, size in enumerate(sizes, 1)}
    whole, room = {}, _MINIATURE_ELEMENTS
    for param in sorted(params, key=Tensor.numel):  # one of each shape, while there is room
        if param.shape not in whole and param.numel() <= room:
            whole[param.shape], room = param, room - param.numel()

    def small(param: Tensor) -> Tensor:
        sizes = {} if whole.get(param.shape) is param else shrunk
        return torch.empty([sizes.get(n, n) for n in param.shape], dtype=param.dtype, device="meta")

    return list(map(small, params))


class Verifier:
    """The original on random weights and gradients, with a port checked against each call.

    Attributes:
        gap: the program's largest error so far, as a share of how far that call moved the tensor.
    """

    def __init__(self, settings: GroupOptions, programs: Mapping[MethodCall, Program]) -> None:
        self._settings, self._programs = settings, programs
        self._table = next(iter(programs.values())).table
        machine = self._machine = self._table.machine
        self._rng, self._calls, self.gap = torch.Generator().manual_seed(0), 0, 0.0
        weights = (self._random(kind, 0.1) for kind in machine.kinds)
        params = [nn.Parameter(weight, weight.is_floating_point()) for weight in weights]
        self._instance = Instance(machine.ctor, params, machine.foreign).build()
        self._instance.has_tables = machine.traits.has_tables
        self._steps = dict.fromkeys(range(len(params)), 0)
        self._history: list[Values] = []
        self._now = self._values()

    def run(self, step: MethodCall, others: Sequence[MethodCall]) -> None:
        """Check the first steps, with the `others` among them, and some at late step counts."""
        for call in others:
            if call.method == "train":
                self.check(call)
        for number in range(5):
            for call in others if number == 2 else ():
                self.check(call)
            self.check(step)
        counters = self._counters()
        spans = [(threshold - 2, 3) for threshold in self._thresholds(step)]
        for target, length in [*spans, (_FAR[0] - 1, 2), (_FAR[1], 1)]:
            self._jump(counters, target)
            for _ in range(length if counters else 0):
                if not self.check(step, may_raise=True):
                    return

    def check(self, call: MethodCall, may_raise: bool = False) -> bool:
        """Compare one call. Returns False if the original raises, where it `may_raise`."""
        program = self._programs[call]
        given = self._feed(call)
        before = self._now | given
        if program.check is not None and any(evaluate(program.check.flags, before)):
            return True  # the original would raise, and leave half a step
        try:
            self._instance.call(call.method, *call.args, **dict(call.kwargs))
        except Exception as error:
            if may_raise:
                return False
            reason = f"fails in `{call.method}` on random gradients: {error!r}."
            raise Refusal("operation", reason) from error
        for index in call.present if call.method == "step" else ():
            self._steps[index] += 1
        after = self._now = self._values()
        self._history = [*self._history[-2:], after]
        outputs = {k: node for k, node in program.capture.outputs.items() if k.path[0] != RAISES}
        captured = dict(zip(outputs, evaluate(list(outputs.values()), before), strict=True))
        self._compare(before, before | captured, after, _CAPTURED)
        kept = {key: value for key, value in after.items() if key not in self._table.derived}
        limit = _NARROW if program.rounds_narrowly else _REWRITTEN
        gap = self._compare(before, before | _simulated(program, before), kept, limit)
        self.gap = max(self.gap, gap)
        return True

    def _feed(self, call: MethodCall) -> Values:
        """Give the original this call's gradients and options, and return them."""
        machine, settings = self._machine, self._settings
        given: Values = {}
        self._calls += 1
        for index, param in enumerate(self._instance.params):
            param.grad = None
            if index in call.present:
                scale = _GRADIENT_SCALES[(self._calls + index % 2) % len(_GRADIENT_SCALES)]
                grad = given[machine.key(index, GRAD)] = self._random(machine.kinds[index], scale)
                param.grad = grad.clone()

        def value(key: Key, _: Any) -> float:
            scale = _LR_SCALES[self._calls % 3] if key.path == LR else 1
            given[key] = settings.values[key] * scale
            return given[key]

        for index, group in enumerate(self._instance.original.param_groups):
            options = machine.traits.unowned(index, settings.options[index])
            group.update(followed_options(index, options, value))
        return given

    def _random(self, kind: TensorKind, scale: float) -> Tensor:
        return (torch.randn(kind.shape, generator=self._rng) * scale).to(kind.dtype)

    def _values(self) -> Values:
        """The original's weights and state, as the machine has them."""
        machine, instance = self._machine, self._instance
        weights = enumerate(instance.params)
        values: Values = {machine.key(n, WEIGHT): param.detach().clone() for n, param in weights}
        trees = instance.take(machine.traits.owned)
        for owner, layout in layouts_of(instance, trees).items():
            known = machine.layouts[owner]
            phases = [phase for phase, other in enumerate(known) if other.matches(layout)]
            if not phases:
                nearest = min(
                    (other.forms.items() ^ layout.forms.items() for other in known), key=len
                )
                name = min((str(path[-1]) for path, _ in nearest), default="state")
                raise Refusal("python-state", f"leaves another `{name}` than was captured. {_WHY}")
            for key, held in self._table.values_of(owner, phases[0], layout.leaves).items():
                values[key] = held.detach().clone() if isinstance(held, Tensor) else plain(held)
            if owner.level == "param":
                values[step_key(owner)] = torch.tensor(self._steps[owner.number], dtype=torch.int32)
        for key in self._table.initial.keys() - values.keys():
            kind = key.kind
            values[key] = 0 if isinstance(kind, type) else torch.zeros(kind.shape, dtype=kind.dtype)
        return values

    def _compare(self, before: Values, ours: Values, theirs: Values, limit: float) -> float:
        """The largest gap between `ours` and `theirs`. One above `limit` is refused."""
        worst, is_rewritten = 0.0, limit > _CAPTURED
        for key, right in theirs.items():
            gap = 0 if key == step_key(key.owner) else _gap(ours[key], right, before[key], limit)
            if gap > limit:
                count, why = max(self._steps.values()), _ROUNDING if is_rewritten else _WHY
                form = "portable operations" if is_rewritten else "its captured step"
                miss = f"the original's `{key.path[-1]}` by {gap:.2g} of its change"
                reason = f"cannot be verified: with {form}, the port misses {miss}"
                raise Refusal("python-state", f"{reason}, at step {count}. {why}")
            worst = max(worst, gap)
        return worst

    # Late step counts

    def _counters(self) -> list[Key]:
        """The slots that have gone up by 1 in each of the last calls."""
        keys = (k for k in self._table.initial if not getattr(k.kind, "shape", ()))
        series = {k: [float(past[k]) for past in self._history] for k in keys if k.path != PHASE}
        return [key for key, (a, b, c) in series.items() if b - a == c - b == 1 and c.is_integer()]

    def _thresholds(self, step: MethodCall) -> list[int]:
        """The first few counts that the step compares anything with, or divides anything by."""
        nodes = in_order(self._programs[step].capture.outputs.values())
        tests = (node for node in nodes if node.op in (*COMPARISONS, "mod", "min", "max"))
        found = {arg.args[0] for test in tests for arg in test.args if arg.op == "const"}
        return sorted(int(n) for n in found if 8 < n < _FAR[1] and n != _FAR[0] and n == int(n))[:2]

    def _jump(self, counters: Sequence[Key], target: int) -> None:
        instance, offset = self._instance, target - max(self._steps.values())
        locations = {(key.owner, key.path) for key in counters}

        def moved(owner: Any, path: Any, old: Any) -> Any:
            if (owner, path) not in locations:
                return old
            return old.add_(offset) if isinstance(old, Tensor) else old + offset

        trees = instance.take(self._machine.traits.owned)
        instance.put(trees, moved, [dict(group) for group in instance.original.param_groups])
        self._steps = {index: count and count + offset for index, count in self._steps.items()}
        self._now = self._values()


_WHY = "Something that the step depends on was not followed, such as a number's type."
_ROUNDING = "The step is too sensitive to rounding for this backend's precision."


def _simulated(program: Program, values: Values) -> Values:
    """What the engine would make of `values` with `program`."""

    def tensor(value: Any, kind: Any) -> Tensor:
        return torch.as_tensor(value, dtype=dtype_of(kind, program.float64))

    uploads = dict(zip(program.uploads, evaluate(program.uploads, values), strict=True))

    def read(node: Node) -> Tensor:
        return tensor(uploads[node] if node in uploads else values[node.args[0]], node.kind)

    shared, new, key_of = program.shared_values(read, _CPU), {}, program.table.machine.key
    for owner, names in program.table.names.items():
        changes = {}
        if owner.level != "param":
            changes = {name: shared[node] for name, node in program.shared_writes.items()}
        elif param_rule := program.param_rules.get(owner.number):
            function, taken = param_rule.rule.function, [shared[n] for n in param_rule.takes]
            assert isinstance(function, PortedRule)
            state = {program.name(k): tensor(values[k], k.kind) for k in (*names, step_key(owner))}
            key, grad = key_of(owner.number, WEIGHT), values.get(key_of(owner.number, GRAD))
            weight, changes = function.given(taken.__getitem__, values[key], grad, state)
            new[key] = values[key] if weight is None else weight
        new |= {key: changes[name] for key, name in names.items() if name in changes}
    return new


def _gap(ours: Any, right: Any, before: Any, limit: float) -> float:
    """The error beyond float32's rounding, as a share of the change."""
    if not isinstance(right, Tensor):
        if float(ours) == right:
            return 0.0
    elif ours.dtype == right.dtype and torch.equal(ours, right):
        return 0.0
    ours, right, before = (
        torch.as_tensor(value, dtype=torch.float64).reshape(-1) for value in (ours, right, before)
    )
    finite = right.isfinite() & before.isfinite()  # beyond that, the original has no step to match
    errors, right, before = (ours - right)[finite].abs(), right[finite], before[finite]
    rounding, change = 1e-6 * float(right.norm()), float((right - before).norm())
    if limit > _CAPTURED and float(errors.norm()) > rounding + limit * change and len(errors) >= 64:
        errors = errors.sort().values[: -1 - len(errors) // 1000]  # rounding may flip a few signs
    excess = float(errors.norm()) - rounding
    return 0.0 if excess <= 0 else excess / change if change and excess == excess else math.inf
