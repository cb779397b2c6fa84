"""A step as pure expressions. Equal expressions are one object, so `is` compares whole graphs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from samestep.utils.callers import NOWHERE, Site

#: What a value depends on: nothing, only options that the host knows, or the device's values.
CONSTANT, OPTION, VARYING = range(3)
MANY = -1  # as a node's `param` or `group`: more than one

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs")
MATH = (
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf", "floor", "ceil", "trunc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "fmod"),
)
#: Operations on Python's numbers.
NUMBER_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_ARITHMETIC, *COMPARISONS)},
    **{name: getattr(math, name) for name in MATH},
    "min": min,
    "max": max,
    "round": round,
    "float": float,
}
_KEEP_INTEGERS = ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "min", "max")


class TensorKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Owner(NamedTuple):
    """The optimizer itself, one of its groups, or one of its parameters."""

    level: str
    number: int


SELF = Owner("self", 0)


class Key(NamedTuple):
    """A value that enters a step or outlives it. Its kind is a `TensorKind`, `int` or `float`."""

    owner: Owner
    path: tuple[Any, ...]
    kind: Any


class Node:
    """One value.

    Attributes:
        op: one of ATen's operations or of `NUMBER_OPS`, or "const", "option" or "input" for a
            leaf, "select" for a merged branch, "fill" and "item" between numbers and tensors,
            "cast", "masked", or "pick" for one of an operation's several results.
        param, group: the index of the one whose values this depends on, or None, or `MANY`.
    """

    __slots__ = ("args", "group", "inputs", "kind", "kwargs", "level", "op", "param", "site")

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: Any, kind: Any, site: Site) -> None:
        self.op, self.args, self.kwargs, self.kind, self.site = op, args, kwargs, kind, site
        self.inputs = tuple(_nodes_in((args, kwargs) if kwargs else args))
        self.level = CONSTANT
        self.param: int | None = None
        self.group: int | None = None
        for node in self.inputs:
            self.level = max(self.level, node.level)
            self.param, self.group = joined(self.param, node.param), joined(self.group, node.group)

    @property
    def is_number(self) -> bool:
        return isinstance(self.kind, type)

    @property
    def dtype(self) -> torch.dtype | None:
        """None unless the value is one tensor."""
        return self.kind.dtype if isinstance(self.kind, TensorKind) else None

    @property
    def is_scalar(self) -> bool:
        return self.is_number or (isinstance(self.kind, TensorKind) and not self.kind.shape)


def joined(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None or one == other else MANY


class Graph:
    """Makes nodes, each only once. New ones are attributed to the line in `site`."""

    def __init__(self) -> None:
        self.site = NOWHERE
        self.group_of: dict[int, int] = {}
        self._nodes: dict[Any, Node] = {}

    def node(self, op: Any, args: tuple[Any, ...], kind: Any, kwargs: Any = ()) -> Node:
        node = self._nodes.get((op, args, kwargs))
        if node is None:
            node = self._nodes[op, args, kwargs] = Node(op, args, kwargs, kind, self.site)
        return node

    def const(self, value: float) -> Node:
        kind = float if isinstance(value, float) else bool if isinstance(value, bool) else int
        value = kind(value)
        if repr(value) not in self._nodes:  # as keys, 1 and 1.0 would be one, and no NaN found
            self._nodes[repr(value)] = Node("const", (value,), (), kind, NOWHERE)
        return self._nodes[repr(value)]

    def leaf(self, key: Key, on_host: bool = False) -> Node:
        node = self.node("option" if on_host else "input", (key,), key.kind)
        node.level, (level, number) = OPTION if on_host else VARYING, key.owner
        if level != "self":
            node.param = number if level == "param" else None
            node.group = self.group_of.get(number) if level == "param" else number
        return node

    def number(self, op: str, *operands: Node | float) -> Node:
        args = tuple(arg if isinstance(arg, Node) else self.const(arg) for arg in operands)
        if all(arg.op == "const" for arg in args):
            return self.const(_calculate(op, [arg.args[0] for arg in args]))
        whole = op in _KEEP_INTEGERS and all(arg.kind is not float for arg in args)
        whole = whole or op in ("floor", "ceil", "trunc", "round")
        return self.node(op, args, bool if op in COMPARISONS else int if whole else float)

    def select(self, condition: Node, yes: Node, no: Node) -> Node:
        kind = yes.kind if yes.kind == no.kind else float if float in (yes.kind, no.kind) else int
        return yes if yes is no else self.node("select", (condition, yes, no), kind)

    def fill(self, value: Node, kind: TensorKind) -> Node:
        return self.node("fill", (value, *kind), kind)

    def item(self, tensor: Node) -> Node:
        dtype = tensor.kind.dtype
        kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
        node = self.node("item", (tensor,), kind)
        return self.const(evaluate([node], {})[0]) if node.level == CONSTANT else node

    def rebuilt(self, node: Node, inputs: Sequence[Node]) -> Node:
        """`node`'s operation on other `inputs`."""
        if all(map(operator.is_, inputs, node.inputs)):
            return node
        self.site = node.site
        if node.op in ("select", "item"):
            return self.select(*inputs) if node.op == "select" else self.item(*inputs)
        if node.op in NUMBER_OPS:
            return self.number(node.op, *inputs)
        remaining = iter(inputs)
        args, kwargs = substituted((node.args, node.kwargs), lambda _: next(remaining))
        return self.node(node.op, args, node.kind, kwargs)

    def rewritten(self, outputs: Mapping[Any, Node], rule: Callable[[Node], Node]) -> Any:
        """`outputs`, with `rule` applied to every node from the leaves up."""
        new: dict[Node, Node] = {}
        for node in in_order(outputs.values()):
            new[node] = rule(self.rebuilt(node, [new[arg] for arg in node.inputs]))
        return {key: new[node] for key, node in outputs.items()}


def _nodes_in(args: tuple[Any, ...]) -> Iterator[Node]:
    for arg in args:
        if type(arg) is Node:
            yield arg
        elif type(arg) is tuple:
            yield from _nodes_in(arg)


def substituted(args: tuple[Any, ...], value_of: Callable[[Node], Any]) -> tuple[Any, ...]:
    """Nested arguments, with each node replaced by its `value_of`."""

    def replaced(arg: Any) -> Any:
        if type(arg) is Node:
            return value_of(arg)
        return substituted(arg, value_of) if type(arg) is tuple else arg

    return tuple(map(replaced, args))


def in_order(outputs: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """The nodes that `outputs` need, in topological order, stopping at those that are `given`."""
    done: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if node in done:
            continue
        if ready or not node.inputs or node in given:
            done[node] = None
        else:
            stack.append((node, True))
            stack += [(arg, False) for arg in reversed(node.inputs)]
    return list(done)


def evaluate(outputs: Sequence[Node], leaves: Mapping[Key, Any]) -> list[Any]:
    """Compute on the host as the original does, with its own operations and Python's numbers."""
    values: dict[Node, Any] = {}
    stack = list(outputs)
    while stack:
        node = stack[-1]
        needed = node.inputs
        if node.op == "select":  # only the side that is taken
            condition, yes, no = needed
            needed = (yes if values[condition] else no,) if condition in values else (condition,)
        if node in values:
            stack.pop()
        elif missing := [arg for arg in needed if arg not in values]:
            stack += missing
        elif node.op in ("option", "input"):
            values[node] = leaves[node.args[0]]
        elif node.op == "select":
            values[node] = values[needed[0]]
        else:
            values[node] = _apply(node.op, *substituted((node.args, node.kwargs), values.get))
    return [values[node] for node in outputs]


def is_constant(node: Node, value: float) -> bool:
    """Whether a scalar always has this `value`."""
    return node.level == CONSTANT and float(evaluate([node], {})[0]) == value


def constant_in(node: Node) -> Any:
    """The one number that fills `node` whatever the weights are, or None."""
    if node.op == "fill":
        node = node.args[0]
    if node.level != CONSTANT or not node.is_scalar:
        return None
    value = evaluate([node], {})[0]
    return value if node.is_number else value.item()


_STRUCTURAL: dict[str, Callable[..., Any]] = {
    "const": lambda value: value,
    "item": lambda tensor: tensor.item(),
    "pick": operator.getitem,
    "cast": lambda tensor, dtype: tensor.to(dtype),
    "fill": lambda value, shape, dtype: torch.full(shape, value, dtype=dtype, device="cpu"),
}


def _apply(op: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    if op in NUMBER_OPS:
        return _calculate(op, args)
    return _STRUCTURAL.get(op, op)(*args, **dict(kwargs))


def _calculate(op: str, args: Sequence[Any]) -> Any:
    try:
        result = NUMBER_OPS[op](*args)
    except (ArithmeticError, ValueError):  # on a side that is not taken
        return math.nan
    return math.nan if isinstance(result, complex) else result
