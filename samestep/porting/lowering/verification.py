"""Compares a port with the original, on real numbers, before it takes a real step.

Each call starts from the original's own state, so errors do not add up and any counter can be
tried. It is checked twice: the captured graph must give the original's results to the last few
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
from samestep.porting.capture.layouts import GRAD, PHASE, RAISES, RATE, WEIGHT, layouts_of
from samestep.porting.capture.machine import Machine
from samestep.porting.capture.slots import step_key
from samestep.porting.ir.graph import COMPARISONS, Key, Node, TensorKind, evaluate, in_order
from samestep.porting.ir.routines import dtype_of
from samestep.porting.lowering.program import PortedRule, Program
from samestep.porting.tracing.numbers import plain
from samestep.porting.tracing.refusal import Refusal

_ENTRIES = 1 << 17  # that keep their true shapes in a miniature
_GRADIENT_SCALES = (1.0, 0.3, 3.0, 0.01, 1.0, 30.0)
_RATE_SCALES = (1.0, 0.5, 1.5)
_FAR = (1000, 100_000)
# As shares of how far a call moves a tensor.
_CAPTURED, _REWRITTEN, _NARROW = 1e-5, 2e-3, 0.05
_CPU = torch.device("cpu")
Values = dict[Key, Any]


def miniature(params: Sequence[Tensor]) -> list[Tensor] | None:
    """Smaller shapes for a large model's parameters, with their sizes in the same order."""
    if sum(map(Tensor.numel, params)) <= _ENTRIES:
        return None
    sizes = sorted({size for param in params for size in param.shape if size > 8})
    shrunk = {size: min(size, 8 + 2 * min(place, 12)) for place, size in enumerate(sizes, 1)}
    whole, room = {}, _ENTRIES
    for param in sorted(params, key=Tensor.numel):  # one of each shape, while there is room
        if param.shape not in whole and param.numel() <= room:
            whole[param.shape], room = param, room - param.numel()
    shapes = (
        p.shape if whole.get(p.shape) is p else [shrunk.get(n, n) for n in p.shape] for p in params
    )
    return [
        torch.empty(it, dtype=p.dtype, device="meta") for it, p in zip(shapes, params, strict=True)
    ]


class Verifier:
    """The original on random weights and gradients, with a port checked against each call.

    Attributes:
        gap: the program's largest error so far, as a share of how far that call moved the tensor.
    """

    def __init__(
        self, machine: Machine, settings: GroupOptions, programs: Mapping[MethodCall, Program]
    ) -> None:
        self._machine, self._settings, self._programs = machine, settings, programs
        self._table = next(iter(programs.values())).table
        self._draws, self._calls, self.gap = torch.Generator().manual_seed(0), 0, 0.0
        params = [
            nn.Parameter(self._random(it, 0.1), it.dtype.is_floating_point) for it in machine.kinds
        ]
        self._instance = Instance(machine.recipe, params, machine.foreign).build()
        self._instance.has_tables = machine.habits.has_tables
        self._steps = dict.fromkeys(range(len(params)), 0)
        self._history: list[Values] = []
        self._now = self._values()

    def run(self, step: MethodCall, others: Sequence[MethodCall]) -> None:
        """Some steps from the start, with the `others` among them, and some at far counters."""
        for call in (it for it in others if it.method == "train"):
            self.check(call)
        for number in range(5):
            for call in others if number == 2 else ():
                self.check(call)
            self.check(step)
        counters = self._counters()
        for target, length in [
            *((it - 2, 3) for it in self._thresholds(step)),
            (_FAR[0] - 1, 2),
            (_FAR[1], 1),
        ]:
            self._jump(counters, target)
            for _ in range(length if counters else 0):
                if not self.check(step, may_raise=True):
                    return

    def check(self, call: MethodCall, may_raise: bool = False) -> bool:
        program, machine = self._programs[call], self._machine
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
        for place in call.present if call.method == "step" else ():
            self._steps[place] += 1
        after = self._now = self._values()
        self._history = [*self._history[-2:], after]
        outputs = {k: it for k, it in program.capture.outputs.items() if k.path[0] != RAISES}
        captured = dict(zip(outputs, evaluate(list(outputs.values()), before), strict=True))
        self._compare(before, before | captured, after, _CAPTURED, outputs)
        kept = {key: it for key, it in after.items() if key not in self._table.derived}
        limit = _NARROW if program.rounds_narrowly else _REWRITTEN
        gap = self._compare(
            before, before | _simulated(machine, program, before), kept, limit, None
        )
        self.gap = max(self.gap, gap)
        return True

    def _feed(self, call: MethodCall) -> Values:
        """Give the original this call's gradients and options, and return them."""
        machine, settings = self._machine, self._settings
        given: Values = {}
        self._calls += 1
        for place, param in enumerate(self._instance.params):
            param.grad = None
            if place in call.present:
                scale = _GRADIENT_SCALES[(self._calls + place % 2) % len(_GRADIENT_SCALES)]
                grad = given[machine.key(place, GRAD)] = self._random(machine.kinds[place], scale)
                param.grad = grad.clone()

        def value(key: Key, _: Any) -> float:
            scale = _RATE_SCALES[self._calls % 3] if key.path == RATE else 1
            given[key] = settings.values[key] * scale
            return given[key]

        for place, group in enumerate(self._instance.original.param_groups):
            options = {
                k: v
                for k, v in settings.options[place].items()
                if (place, k) not in machine.habits.owned
            }
            group.update(followed_options(place, options, value))
        return given

    def _random(self, kind: TensorKind, scale: float) -> Tensor:
        return (torch.randn(kind.shape, generator=self._draws) * scale).to(kind.dtype)

    def _values(self) -> Values:
        """The original's weights and state, as the machine has them."""
        machine, instance = self._machine, self._instance
        weights = enumerate(instance.params)
        values: Values = {machine.key(n, WEIGHT): it.detach().clone() for n, it in weights}
        trees = instance.take(machine.habits.owned)
        for owner, layout in layouts_of(instance, trees).items():
            phases = [n for n, it in enumerate(machine.layouts[owner]) if it.matches(layout)]
            if not phases:
                nearest = min(
                    (it.forms.items() ^ layout.forms.items() for it in machine.layouts[owner]),
                    key=len,
                )
                name = min((str(path[-1]) for path, _ in nearest), default="state")
                raise Refusal("python-state", f"leaves another `{name}` than was captured. {_WHY}")
            held = self._table.values_of(owner, phases[0], layout.leaves)
            values |= {
                key: it.detach().clone() if isinstance(it, Tensor) else plain(it)
                for key, it in held.items()
            }
            if owner.level == "param":
                values[step_key(owner)] = torch.tensor(self._steps[owner.number], dtype=torch.int32)
        for key in self._table.initial.keys() - values.keys():
            values[key] = (
                torch.zeros(key.kind.shape, dtype=key.kind.dtype)
                if isinstance(key.kind, TensorKind)
                else 0
            )
        return values

    def _compare(
        self,
        before: Values,
        ours: Values,
        theirs: Values,
        limit: float,
        nodes: Mapping[Key, Node] | None,
    ) -> float:
        worst = 0.0
        for key, right in theirs.items():
            if (
                key == step_key(key.owner)
                or (gap := _gap(ours[key], right, before[key], limit)) <= 0
            ):
                continue
            if gap > limit:
                count = max(self._steps.values())
                what = "its captured step" if nodes is not None else "portable operations"
                miss = f"the original's `{key.path[-1]}` by {gap:.2g} of its change"
                reason = (
                    f"cannot be verified: with {what}, the port misses {miss}, at step {count}."
                )
                raise Refusal(
                    "python-state", f"{reason} {_WHY if nodes is not None else _ROUNDING}"
                )
            worst = max(worst, gap)
        return worst

    # Far counters

    def _counters(self) -> list[Key]:
        scalars = (key for key in self._table.initial if not getattr(key.kind, "shape", ()))
        series = {
            key: [float(it[key]) for it in self._history] for key in scalars if key.path != PHASE
        }
        return [key for key, (a, b, c) in series.items() if b - a == c - b == 1 and c.is_integer()]

    def _thresholds(self, step: MethodCall) -> list[int]:
        """The first few counts that it compares anything with, or divides anything by."""
        nodes = in_order(self._programs[step].capture.outputs.values())
        tests = (it for it in nodes if it.op in (*COMPARISONS, "mod", "min", "max"))
        found = {it.args[0] for test in tests for it in test.args if it.op == "const"}
        return sorted(
            int(it) for it in found if 8 < it < _FAR[1] and it != _FAR[0] and it == int(it)
        )[:2]

    def _jump(self, counters: Sequence[Key], target: int) -> None:
        instance, offset = self._instance, target - max(self._steps.values())
        places = {(key.owner, key.path) for key in counters}

        def moved(owner: Any, path: Any, old: Any) -> Any:
            if (owner, path) not in places:
                return old
            return old.add_(offset) if isinstance(old, Tensor) else old + offset

        trees = instance.take(self._machine.habits.owned)
        instance.put(trees, moved, [dict(group) for group in instance.original.param_groups])
        self._steps = {place: count and count + offset for place, count in self._steps.items()}
        self._now = self._values()


_WHY = "Something that the step depends on was not followed, such as a number's type."
_ROUNDING = "The step is too sensitive to rounding for this backend's precision."


def _simulated(machine: Machine, program: Program, values: Values) -> Values:
    """What the engine would make of `values` with `program`."""

    def tensor(value: Any, kind: Any) -> Tensor:
        return torch.as_tensor(value, dtype=dtype_of(kind, program.float64))

    uploads = dict(zip(program.uploads, evaluate(program.uploads, values), strict=True))

    def read(node: Node) -> Tensor:
        return tensor(uploads[node] if node in uploads else values[node.args[0]], node.kind)

    shared, new = program.shared_values(read, _CPU), {}
    for owner, names in program.table.names.items():
        changes = {
            name: shared[program.shared_writes[name]]
            for name in names.values()
            if owner.level != "param" and name in program.shared_writes
        }
        if owner.level == "param" and (part := program.parts.get(owner.number)):
            assert isinstance(part.rule.function, PortedRule)
            state = {
                program.name(key): tensor(values[key], key.kind)
                for key in (*names, step_key(owner))
            }
            key, taken = machine.key(owner.number, WEIGHT), [shared[it] for it in part.takes]
            grad = values.get(machine.key(owner.number, GRAD))
            weight, changes = part.rule.function.given(taken.__getitem__, values[key], grad, state)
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
        torch.as_tensor(it, dtype=torch.float64).reshape(-1) for it in (ours, right, before)
    )
    finite = right.isfinite() & before.isfinite()  # beyond that, the original has no step to match
    errors, right, before = (ours - right)[finite].abs(), right[finite], before[finite]
    rounding, change = 1e-6 * float(right.norm()), float((right - before).norm())
    if limit > _CAPTURED and float(errors.norm()) > rounding + limit * change and len(errors) >= 64:
        errors = errors.sort().values[: -1 - len(errors) // 1000]  # rounding may flip a few signs
    excess = float(errors.norm()) - rounding
    return 0.0 if excess <= 0 else excess / change if change and excess == excess else math.inf
