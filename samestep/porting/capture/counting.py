"""What follows from a count of steps and the options alone can be tried at every count."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.porting.capture.layouts import PHASE
from samestep.porting.ir.graph import COMPARISONS, VARYING, Graph, Key, Node, evaluate, in_order
from samestep.porting.ir.routines import Routine, dtype_of, is_pointwise
from samestep.porting.tracing.refusal import Refusal
from samestep.porting.tracing.tensors import aten

_COUNTING = ("add", "const", "fill", "cast", "item", "float", aten.add.Tensor, aten.add.Scalar)
_EVERY_COUNT = 1 << 17  # beyond this, a thousand more are tried
_PHASES = (0, 1, 2, 3)
_ROUNDINGS = ("floor", "ceil", "trunc", "round", "floordiv")
_Sources = frozenset[Node] | None  # the slots that a number is made of, or None if data is in it


def adds_one(after: Node, leaf: Node) -> bool:
    """Whether `after` is a count's old value, `leaf`, plus 1."""
    if any(it.op not in _COUNTING and it is not leaf for it in in_order([after])):
        return False
    starts = [n if leaf.is_number else torch.tensor(n, dtype=leaf.kind.dtype) for n in (3, 10)]
    return all(float(evaluate([after], {leaf.args[0]: n})[0]) == float(n) + 1 for n in starts)


class Sweep:
    """Answers for one capture, whose `guards` it adds to.

    Args:
        derived: the keys that follow from the engine's count.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[Key, Node],
        derived: Container[Key],
        options: Mapping[Key, float],
        guards: dict[Node, Any],
    ) -> None:
        self._graph, self._outputs, self._derived = graph, outputs, derived
        self._options, self._guards = options, guards
        self._sources: dict[Node, _Sources] = {}

    def is_never_set(self, flag: Node) -> bool:
        """Whether no count makes the original raise, so that a step need not be checked."""
        tried = self._at_every_count(flag, float64=True)
        return tried is not None and not any(values.any() for values in tried)

    def without_ties(self, node: Node) -> Node:
        """For a device without float64: `node` in a form that gives Python's result."""
        decides = node.op in COMPARISONS or node.op in _ROUNDINGS
        if not decides or node.level != VARYING or float not in (it.kind for it in node.inputs):
            return node
        if any(map(self._accumulates, self._sources_of(node) or ())):
            raise _tie(node, "a float that it updates in each step")
        exact, rounded = (self._at_every_count(node, float64) for float64 in (True, False))
        pairs = zip(exact or (), rounded or (), strict=True)
        if all(a[:_EVERY_COUNT].equal(b[:_EVERY_COUNT].to(a.dtype)) for a, b in pairs):
            return node
        assert exact is not None
        switches = (exact[0][1:] != exact[0][:-1]).nonzero().flatten().tolist()
        if len(exact) > 1 or len(switches) != 1 or node.op not in COMPARISONS:
            raise _tie(node, "a fraction of its count")
        self._guards |= {it: self._options[it.args[0]] for it in _leaves(node, "option")}
        (leaf,) = _leaves(node, "input")
        count = leaf if leaf.is_number else self._graph.item(leaf)
        return self._graph.number("le" if exact[0][0] else "gt", count, switches[0])

    def _at_every_count(self, node: Node, float64: bool) -> tuple[Tensor, ...] | None:
        """Its values in each phase, unless more than one count or anything else is in it."""
        if (sources := self._sources_of(node)) is None:
            return None
        phases = {leaf for leaf in sources if leaf.args[0].path == PHASE}
        counts = sources - phases
        if len(counts) > 1 or len(phases) > 2 or not all(map(self.counts, counts)):
            return None
        fixed = [it for it in in_order([node], _Fixed()) if it.level != VARYING]
        given: dict[Node, Any] = dict.fromkeys(phases, _PHASES) | dict.fromkeys(counts, None)
        given |= zip(fixed, ((float(it),) for it in evaluate(fixed, self._options)), strict=True)
        routine = Routine([node], given, float64)
        return _tried(
            routine, tuple((dtype_of(it.kind, float64), given[it]) for it in routine.inputs)
        )

    def _sources_of(self, node: Node) -> _Sources:
        for it in in_order([node], self._sources):
            if it in self._sources:
                continue
            inputs = [self._sources[part] for part in it.inputs]
            if not it.is_scalar or not is_pointwise(it) or None in inputs:
                self._sources[it] = None
            elif it.op == "input":
                is_slot = it.args[0].path[0] not in ("option", "weight", "grad")
                self._sources[it] = frozenset([it]) if is_slot else None
            else:
                self._sources[it] = frozenset().union(*inputs)  # type: ignore[arg-type]
        return self._sources[node]

    def counts(self, leaf: Node) -> bool:
        """Whether it only ever stays, gains 1 or starts again."""
        graph, sides = self._graph, [self._outputs.get(leaf.args[0], leaf)]
        if leaf.args[0] in self._derived or leaf.kind is not int:
            return leaf.args[0] in self._derived
        while sides:
            side = sides.pop()
            if side.op == "select":
                sides += side.args[1:]
            elif side.op == "add" and side.args[1] is graph.const(1):
                sides.append(side.args[0])
            elif side is not leaf and not (side.op == "const" and side.args[0] >= 0):
                return False
        return True

    def _accumulates(self, leaf: Node) -> bool:
        """Whether it is a Python float that goes on from its last value, with no data in it."""
        new = self._outputs.get(leaf.args[0], leaf)
        if leaf.kind is not float or self._sources_of(new) is None:
            return False
        sums = (it for it in in_order([new]) if it.op in ("add", "sub", "mul", "truediv"))
        return any(leaf in (self._sources_of(it) or ()) for it in sums)


class _Fixed:
    def __contains__(self, node: Any) -> bool:
        return bool(node.level != VARYING)


def _leaves(node: Node, op: str) -> list[Node]:
    return [it for it in in_order([node]) if it.op == op]


@functools.lru_cache(maxsize=64)
def _tried(routine: Routine, inputs: tuple[tuple[torch.dtype, Any], ...]) -> tuple[Tensor, ...]:
    """Its result for each choice among the `inputs`' values. None stands for all the counts."""
    far = torch.logspace(17, 30, 1000, base=2, dtype=torch.float64, device="cpu").long()
    counts = torch.cat([torch.arange(_EVERY_COUNT, device="cpu"), far])
    choices = [
        [torch.as_tensor(value, dtype=dtype, device="cpu") for value in values or [counts]]
        for dtype, values in inputs
    ]
    results = (routine(it.__getitem__, counts.device)[0] for it in itertools.product(*choices))
    return tuple(result.expand(counts.shape) for result in results)


def _tie(node: Node, what: str) -> Refusal:
    reason = f"decides by {what}, which float32 would round to another step."
    return Refusal("python-counter", reason, "Compare the count of steps itself.", node.site)
