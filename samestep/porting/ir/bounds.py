"""Interval analysis, which rules out errors such as a division by a norm plus an epsilon."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from samestep.porting.ir.graph import CONSTANT, VARYING, Graph, Key, Node, evaluate, in_order
from samestep.porting.ir.routines import name_of

Interval = tuple[float, float]
_ANY, _FRACTION, _NOT_NEGATIVE = (-math.inf, math.inf), (0.0, 1.0), (0.0, math.inf)
# An option is only known to stay within the first of these that holds it now.
_OPTIONS = ((1e-37, 1 - 2**-24), (0.0, 1 - 2**-24), (1e-37, math.inf), _NOT_NEGATIVE)
_NEVER_NEGATIVE = ("abs", "linalg_vector_norm", "norm", "sqrt", "exp", "std", "var")
_WITHIN_INPUTS = ("item", "float", "fill", "reshape", "mean", "select")


class Bounds:
    """The range of each number. What this assumes of the options is added to `guards`.

    Args:
        outputs: each slot's next value.
        start: gives the number that a slot begins with, if it is one.
        counts: whether a slot is a count of steps.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[Key, Node],
        start: Callable[[Key], Any],
        counts: Callable[[Node], bool],
        options: Mapping[Key, float],
        guards: dict[Node, Any],
    ) -> None:
        self._graph, self._outputs, self._start, self._counts = graph, outputs, start, counts
        self._options, self._guards = options, guards
        self._known: dict[Node, Interval] = {}

    def simplified(self, node: Node) -> Node:
        """`node`, or its other side if it selects by a comparison with 0 that never holds."""
        test = node.args[0] if node.op == "select" else node
        if test.op not in ("eq", "le", "lt") or test is node or test.args[1].args != (0,):
            return node
        least, _ = self._of(test.args[0], self._known)
        return node.args[2] if least > 0 or (least == 0 and test.op == "lt") else node

    def _of(self, root: Node, known: dict[Node, Interval]) -> Interval:
        for node in in_order([root], known):
            if node.op == "input" and node not in known:
                known[node] = self._of_slot(node, is_nested=known is not self._known)
            elif node not in known:
                known[node] = self._derived(node, [known[arg] for arg in node.inputs])
        return known[root]

    def _of_slot(self, leaf: Node, is_nested: bool) -> Interval:
        """By induction: a slot that starts in [0, 1], and that a step keeps there, stays there."""
        if self._counts(leaf):
            return _NOT_NEGATIVE
        start, new = self._start(leaf.args[0]), self._outputs.get(leaf.args[0], leaf)
        if is_nested or not leaf.is_scalar or start is None or not 0 <= start <= 1:
            return _ANY
        least, most = self._of(new, {leaf: _FRACTION})
        return _FRACTION if least >= 0 and most <= 1 else _ANY

    def _derived(self, node: Node, inputs: list[Interval]) -> Interval:
        if node.level != VARYING and node.is_number:
            return self._of_fixed(node)
        name, inputs = name_of(node.op), inputs[node.op == "select" :] or [_ANY]
        (a, b), (c, d) = inputs[0], inputs[-1]
        if name in _WITHIN_INPUTS:
            return min(a, c), max(b, d)
        if name == "clamp_min" or (name == "max" and node.is_number):
            return max(a, c), max(b, d)
        if name in ("add", "sub") and len(inputs) == 2:
            return (a + c, b + d) if name == "add" else (a - d, b - c)
        if name == "mul" and min(a, c) >= 0:
            return a * c if a * c > 1e-37 else 0.0, b * d if b and d else 0.0
        if name == "pow" and min(a, c) >= 0 and b <= 1:
            return _FRACTION
        is_square = name == "pow" and c == d and c % 2 == 0
        is_square |= name == "mul" and node.inputs[0] is node.inputs[1]
        if is_square or (name in ("div", "truediv", "pow", "sum") and min(a, c) >= 0):
            return _NOT_NEGATIVE
        if name == "sqrt" and a > 0:
            return math.sqrt(a), math.sqrt(b)
        return _NOT_NEGATIVE if name in _NEVER_NEGATIVE else _ANY

    def _of_fixed(self, node: Node) -> Interval:
        value = evaluate([node], self._options)[0]
        if node.level == CONSTANT:
            return value, value
        least, most = next((span for span in _OPTIONS if span[0] <= value <= span[1]), _ANY)
        if (least, most) != _ANY:
            tests = self._graph.number("ge", node, least), self._graph.number("le", node, most)
            self._guards |= dict.fromkeys(tests, True)
        return least, most
