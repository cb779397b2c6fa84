"""Rules out errors by the sign of a number, as a division by a norm plus an epsilon."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from samestep.porting.graph import VARYING, Graph, Key, Node, evaluate, in_order
from samestep.porting.routines import name_of

ANY, NOT_NEGATIVE, POSITIVE = range(3)
_NEVER_NEGATIVE = ("abs", "linalg_vector_norm", "norm", "sqrt", "exp", "std", "var")
_KEEP_SIGNS = ("item", "float", "fill", "reshape", "sum", "mean", "sqrt", "abs", "select")
_NEEDS = {"eq": POSITIVE, "le": POSITIVE, "lt": NOT_NEGATIVE}


class Signs:
    """What it takes from the options' signs goes among the `guards`."""

    def __init__(self, graph: Graph, options: Mapping[Key, float], guards: dict[Node, Any]) -> None:
        self._graph, self._options, self._guards = graph, options, guards
        self._signs: dict[Node, int] = {}

    def simplified(self, node: Node) -> Node:
        """`node`, or its other side if it selects by a comparison with 0 that never holds."""
        test = node.args[0] if node.op == "select" else None
        if test is None or test.op not in _NEEDS or test.args[1] is not self._graph.const(0):
            return node
        for it in in_order([test.args[0]], self._signs):
            if it not in self._signs:
                self._signs[it] = self._sign(it)
        return node.args[2] if self._signs[test.args[0]] >= _NEEDS[test.op] else node

    def _sign(self, node: Node) -> int:
        if node.level != VARYING and node.is_number:
            value = evaluate([node], self._options)[0]
            sign = POSITIVE if value > 0 else NOT_NEGATIVE if value == 0 else ANY
            if sign:
                self._guards[self._graph.number("gt" if value else "ge", node, 0)] = True
            return sign
        name = name_of(node.op)
        signs = [self._signs[it] for it in node.inputs[node.op == "select" :]] or [ANY]
        if name == "clamp_min" or (name == "max" and node.is_number):
            return max(signs)
        if name == "add" and len(signs) == 2 and min(signs):
            return max(signs)
        if name == "pow" and node.args[1].op == "const" and node.args[1].args[0] % 2 == 0:
            return NOT_NEGATIVE
        if name in ("mul", "div", "truediv", "pow"):  # which may round to zero
            is_square = name == "mul" and node.inputs[0] is node.inputs[1]
            return NOT_NEGATIVE if is_square or min(signs) else ANY
        kept = min(signs) if name in _KEEP_SIGNS else ANY
        return max(kept, NOT_NEGATIVE if name in _NEVER_NEGATIVE else ANY)
