"""Joins the two sides of a branch into one graph.

Each side is a run in which all parameters went the same way. The two are walked together, and
a `select` goes in as deep as they differ, on the condition of the parameter that the difference
belongs to. That assumes something of the original, which `agrees` then tests.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from typing import Any

from samestep.porting.ir.graph import MANY, VARYING, Graph, Node, in_order, joined, substituted

#: A branch's conditions, by the parameter and the group that each was tested for.
Conditions = Mapping[tuple[int | None, int | None], Node]
_Merging = Generator[tuple[Node, Node, Node | None], tuple[Node, bool], tuple[Node, bool]]


class Entangled(Exception):
    """The sides differ in something that belongs to no one condition."""


class Merger:
    """Merges values that were computed with `conditions` all true, and all false."""

    def __init__(self, graph: Graph, conditions: Conditions) -> None:
        self._graph = graph
        self._by_param = {p: test for (p, _), test in conditions.items() if p is not None}
        by_group: dict[int | None, list[Node]] = {}
        for (_, group), condition in conditions.items():
            by_group.setdefault(group, []).append(condition)
        self._by_group = {group: tests[0] for group, tests in by_group.items() if len(tests) == 1}
        self._only = next(iter(conditions.values())) if len(conditions) == 1 else None
        self._merged: dict[tuple[Any, ...], tuple[Node, bool]] = {}

    def merge(self, yes: Node, no: Node, param: int | None, group: int | None) -> Node:
        """The value of `param` or `group` that is `yes` on one side and `no` on the other."""
        # A sum over all parameters is too deep to recurse into.
        stack = [self._merge(yes, no, self._condition(param, group))]
        result: Any = None
        while stack:
            try:
                stack.append(self._merge(*stack[-1].send(result)))
                result = None
            except StopIteration as finished:
                stack.pop()
                result = finished.value
        return result[0]

    def _condition(self, param: int | None, group: int | None) -> Node | None:
        own = self._by_param.get(MANY if param is None else param)
        return self._only or own or (None if group in (None, MANY) else self._by_group.get(group))

    def _merge(self, yes: Node, no: Node, inherited: Node | None) -> _Merging:
        """Returns the merged node, and whether that depends on the `inherited` condition."""
        if yes is no:
            return yes, False
        if known := self._merged.get((yes, no)) or self._merged.get((yes, no, inherited)):
            return known
        own = self._condition(joined(yes.param, no.param), joined(yes.group, no.group))
        condition, used = own or inherited, False
        if _alike(yes, no):
            inputs = []
            for pair in zip(yes.inputs, no.inputs, strict=True):
                node, depends = yield *pair, condition
                inputs.append(node)
                used |= depends
            node = self._graph.rebuilt(no, inputs)
        elif condition is None:
            raise Entangled
        else:
            self._graph.site = condition.site
            node, used = self._graph.select(condition, yes, no), True
        used &= own is None
        self._merged[(yes, no, inherited) if used else (yes, no)] = node, used
        return node, used


def _alike(yes: Node, no: Node) -> bool:
    """Whether both are the same operation, on inputs that can be merged in their turn."""
    if yes.op != no.op or not yes.inputs or not _can_select(yes, no, whole=True):
        return False
    if yes.is_number and VARYING not in (yes.level, no.level):  # the host computes these better
        return False
    forms = [substituted((side.args, side.kwargs), lambda _: Node) for side in (yes, no)]
    if forms[0] != forms[1]:
        return False
    pairs = list(zip(yes.inputs, no.inputs, strict=True))
    related = yes.site == no.site or any(a is b for a, b in pairs)
    return related and all(a is b or _can_select(a, b) or _alike(a, b) for a, b in pairs)


def _can_select(yes: Node, no: Node, whole: bool = False) -> bool:
    if yes.is_number and no.is_number:
        return (yes.kind is bool) == (no.kind is bool)
    return yes.kind == no.kind and (whole or type(yes.kind) is not tuple)


def agrees(
    graph: Graph,
    merged: Mapping[Any, Node],
    run: Mapping[Any, Node],
    outcome: Callable[[Node], bool | None],
) -> bool:
    """Whether `merged` becomes the very graph of `run`, given the `outcome` of its conditions."""
    chosen: dict[Node, Node | None] = {}
    for node in in_order(merged.values()):
        inputs: list[Any] = [chosen[arg] for arg in node.inputs]
        if node.op == "select":
            taken = inputs[0] and outcome(inputs[0])
            same = inputs[1] if inputs[1] is inputs[2] else None
            chosen[node] = same if taken is None else inputs[1 if taken else 2]
        else:
            chosen[node] = None if None in inputs else graph.rebuilt(node, inputs)
    return all(chosen[node] is run[key] for key, node in merged.items())
