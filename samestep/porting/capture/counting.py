"""Evaluates, at every step count, what depends on that count and the options alone."""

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
    if any(node.op not in _COUNTING and node is not leaf for node in in_order([after])):
        return False
    starts = [n if leaf.is_number else torch.tensor(n, dtype=leaf.kind.dtype) for n in (3, 10)]
    return all(float(evaluate([after], {leaf.args[0]: n})[0]) == float(n) + 1 for n in starts)


class Sweep:
    """Sweeps the counts for one capture. What it assumes of the options is added to `guards`.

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
        if not decides or node.level != VARYING or float not in (arg.kind for arg in node.inputs):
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
        self._guards |= {
            option: self._options[option.args[0]] for option in _leaves(node, "option")
        }
        (leaf,) = _leaves(node, "input")
        count = leaf if leaf.is_number else self._graph.item(leaf)
        return self._graph.number("le" if exact[0][0] else "gt", count, switches[0])

    def _at_every_count(self, node: Node, float64: bool) -> tuple[Tensor, ...] | None:
        """`node`'s values in each phase. None if it depends on several counts, or on data."""
        if (sources := self._sources_of(node)) is None:
            return None
        phases = {leaf for leaf in sources if leaf.args[0].path == PHASE}
        counts = sources - phases
        if len(counts) > 1 or len(phases) > 2 or not all(map(self.counts, counts)):
            return None
        constants = {value for value in in_order([node]) if value.level != VARYING}
        fixed = [value for value in in_order([node], constants) if value in constants]
        given: dict[Node, Any] = dict.fromkeys(phases, _PHASES) | dict.fromkeys(counts, None)
        given |= zip(
            fixed, ((float(value),) for value in evaluate(fixed, self._options)), strict=True
        )
        routine = Routine([node], given, float64)
        inputs = tuple((dtype_of(arg.kind, float64), given[arg]) for arg in routine.inputs)
        return _tried(routine, inputs)

    def _sources_of(self, root: Node) -> _Sources:
        for node in in_order([root], self._sources):
            if node in self._sources:
                continue
            inputs = [self._sources[arg] for arg in node.inputs]
            if not node.is_scalar or not is_pointwise(node) or None in inputs:
                self._sources[node] = None
            elif node.op == "input":
                is_slot = node.args[0].path[0] not in ("option", "weight", "grad")
                self._sources[node] = frozenset([node]) if is_slot else None
            else:
                self._sources[node] = frozenset().union(*inputs)  # type: ignore[arg-type]
        return self._sources[root]

    def counts(self, leaf: Node) -> bool:
        """Whether a slot only ever stays, gains 1 or starts again."""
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
        """Whether a slot is a Python float that goes on from its last value, with no data in it."""
        new = self._outputs.get(leaf.args[0], leaf)
        if leaf.kind is not float or self._sources_of(new) is None:
            return False
        sums = (node for node in in_order([new]) if node.op in ("add", "sub", "mul", "truediv"))
        return any(leaf in (self._sources_of(node) or ()) for node in sums)


def _leaves(root: Node, op: str) -> list[Node]:
    return [node for node in in_order([root]) if node.op == op]


@functools.lru_cache(maxsize=64)
def _tried(routine: Routine, inputs: tuple[tuple[torch.dtype, Any], ...]) -> tuple[Tensor, ...]:
    """A routine's result for each choice among the `inputs`' values. None means all counts."""
    far = torch.logspace(17, 30, 1000, base=2, dtype=torch.float64, device="cpu").long()
    counts = torch.cat([torch.arange(_EVERY_COUNT, device="cpu"), far])
    choices = [
        [torch.as_tensor(value, dtype=dtype, device="cpu") for value in values or [counts]]
        for dtype, values in inputs
    ]
    results = (routine(args.__getitem__, counts.device)[0] for args in itertools.product(*choices))
    return tuple(result.expand(counts.shape) for result in results)


def _tie(node: Node, what: str) -> Refusal:
    reason = f"decides by {what}, which float32 would round to another step."
    return Refusal("python-counter", reason, "Compare the count of steps itself.", node.site)
