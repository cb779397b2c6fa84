"""Traces Python's numbers: counters, options, and whatever `.item()` returns."""

from __future__ import annotations

import builtins
import functools
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from samestep.porting.ir.graph import COMPARISONS, MATH, NUMBER_OPS, VARYING, Graph, Node
from samestep.porting.tracing.refusal import Refusal


class Follower(Protocol):
    """What a number asks of the recording that it belongs to."""

    graph: Graph

    def decide(self, condition: Node) -> bool: ...

    def value_of(self, node: Node, use: str) -> Any: ...

    def index_of(self, number: Any) -> int: ...

    def text_of(self, node: Node, specification: str) -> str: ...

    def raise_if(self, condition: Node, error: BaseException, checked: bool = True) -> None: ...


class Number(torch.SymFloat):
    """A number that has an expression and no value, so nothing can read it unnoticed.

    Its base class is only there to get it past torch's argument parser.
    """

    node: Any

    def __init__(self, node: Node, follower: Follower) -> None:
        self.node, self.follower = node, follower

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # `isinstance` believes this
        return self.node.kind

    def __bool__(self) -> bool:
        return bool(calculate("ne", self, 0))

    def __float__(self) -> float:
        return float(self.follower.value_of(self.node, "is given to code that is not Python's"))

    def __int__(self) -> int:
        return int(self.follower.value_of(self.node, "is given to code that is not Python's"))

    def __index__(self) -> int:
        return self.follower.index_of(self)

    def __hash__(self) -> int:
        return hash(self.follower.value_of(self.node, "is used as a key"))

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return calculate("round", self)
        return calculate("round", calculate("mul", self, 10.0**digits)) / 10.0**digits

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __and__(self, mask: Any) -> Any:
        if type(mask) is int and mask >= 0 and not mask & (mask + 1):
            return calculate("mod", self, mask + 1)
        return self.__index__() & mask

    def __pos__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object = None) -> Any:
        return self

    __copy__ = __deepcopy__

    def __format__(self, specification: str = "") -> str:
        return self.follower.text_of(self.node, specification)

    __repr__ = __str__ = __format__

    def is_integer(self) -> bool:
        return bool(calculate("mod", self, 1) == 0)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = _NUMPY.get(ufunc.__name__, ufunc.__name__)
        if method == "__call__" and name in NUMBER_OPS and not kwargs:
            return calculate(name, *(arg.item() if _is_numpy_scalar(arg) else arg for arg in args))
        return getattr(ufunc, method)(*(float(arg) if is_followed(arg) else arg for arg in args))


_NUMPY = {
    "multiply": "mul",
    "subtract": "sub",
    "divide": "truediv",
    "power": "pow",
    "minimum": "min",
    "maximum": "max",
    "absolute": "abs",
    "negative": "neg",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
# Where Python raises: the operand, its comparison with 0, and the error.
_FAILURES = {
    **dict.fromkeys(("truediv", "floordiv", "mod"), (1, "eq", ZeroDivisionError)),
    **dict.fromkeys(("log", "log2", "log10"), (0, "le", ValueError)),
    "sqrt": (0, "lt", ValueError),
}
_MESSAGES = {ZeroDivisionError: "division by zero", ValueError: "math domain error"}


def is_followed(value: object) -> bool:
    return type(value) is Number


def _is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and value.ndim == 0


def calculate(op: str, *operands: Any) -> Any:
    """One of `NUMBER_OPS`. A comparison is a branch, and gives a real bool."""
    follower = next((operand.follower for operand in operands if is_followed(operand)), None)
    if follower is None:
        return NUMBER_OPS[op](*operands)
    if not all(is_followed(operand) or isinstance(operand, numbers.Real) for operand in operands):
        return NotImplemented
    graph = follower.graph
    nodes = [
        operand.node if is_followed(operand) else graph.const(plain(operand))
        for operand in operands
    ]
    if op in COMPARISONS and nodes[0] is nodes[1] and nodes[0].kind is int:
        return NUMBER_OPS[op](0, 0)
    _raise_as_python_would(follower, op, *nodes)
    node = graph.number(op, *nodes)
    return follower.decide(node) if op in COMPARISONS else Number(node, follower)


def _raise_as_python_would(follower: Follower, op: str, *operands: Node) -> None:
    number, first, last = follower.graph.number, operands[0], operands[-1]
    if op in _FAILURES:
        index, comparison, error = _FAILURES[op]
        follower.raise_if(number(comparison, operands[index], 0), error(_MESSAGES[error]))
    elif op == "pow" and last.op == "const" and last.args[0] < 0:
        follower.raise_if(number("eq", first, 0), ZeroDivisionError(_MESSAGES[ZeroDivisionError]))
    if op in ("pow", "exp"):
        size = number("log", number("max", number("abs", first), 1e-300))
        logarithm = first if op == "exp" else number("mul", size, last)
        too_large = number("gt", logarithm, math.log(sys.float_info.max))
        follower.raise_if(too_large, OverflowError("math range error"), last.op != "const")
    elif first.kind is last.kind is int and _can_outgrow(op, first, last):
        exact = number(op, number("float", first), number("float", last))
        reason = "computes a whole number that needs more than 64 bits."
        overflow = Refusal("python-counter", reason, "Make it a float, or bound it.")
        follower.raise_if(number("gt", number("abs", exact), 2.0**62), overflow)


def _can_outgrow(op: str, *operands: Node) -> bool:
    """Whether whole numbers may grow faster than by counting."""
    return op == "mul" or (op in ("add", "sub") and all(node.level == VARYING for node in operands))


def plain(number: Any) -> Any:
    """A Python `int` or `float`, for a number that may be numpy's."""
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def _define(name: str, reflected: bool = False) -> None:
    def method(self: Number, *others: Any) -> Any:
        return calculate(name, *others, self) if reflected else calculate(name, self, *others)

    setattr(Number, f"__{'r' * reflected}{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _define(_name)
    _define(_name, reflected=True)
for _name in (*COMPARISONS, "neg", "abs", "floor", "ceil", "trunc"):
    _define(_name)


# Shims that replace builtins and `math`'s functions while the original runs


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _following(real: Any, followed: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_as_number, args))
        return (followed if any(map(is_followed, args)) else real)(*args, **kwargs)

    return function


def _is_traced_number(tensor: Tensor) -> bool:
    return hasattr(tensor, "stands_for") and tensor.ndim == 0 and tensor.is_floating_point()


def _extreme(real: Any) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else args
        tensors = [item for item in items if isinstance(item, Tensor)]
        if not kwargs and len(items) == 2 and len(tensors) == 1 and _is_traced_number(tensors[0]):
            first, second = items  # no branch, whose sides would differ in their types
            return torch.where(second > first if real is max else second < first, second, first)
        if kwargs or not any(map(is_followed, items)) or tensors:
            return real(items, **kwargs)
        return functools.reduce(functools.partial(calculate, real.__name__), items)

    return function


def _standing_in(real: Any, call: Callable[..., Any]) -> type:
    """A class that passes for the builtin `real`, but is called as `call`."""

    class Meta(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real)

        def __eq__(cls, other: object) -> bool:
            return other is real or other is cls

        def __hash__(cls) -> int:
            return hash(real)

    return Meta(real.__name__, (real,), {"__module__": "builtins"})


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return type(*args, **kwargs)
    cls = args[0].__class__ if is_followed(args[0]) else type(args[0])
    cls = getattr(args[0], "stands_for", cls) if isinstance(args[0], Tensor) else cls
    return BUILTINS[cls.__name__] if cls in (int, float) else cls


def _log(x: Any, base: Any = None) -> Any:
    return calculate("log", x) if base is None else calculate("log", x) / calculate("log", base)


BUILTINS: dict[str, Any] = {
    "float": _standing_in(float, _following(float, lambda x: calculate("float", x))),
    "int": _standing_in(int, _following(int, lambda x: calculate("trunc", x))),
    "type": _standing_in(type, _type),
    "min": _extreme(builtins.min),
    "max": _extreme(builtins.max),
}
_MATH: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(calculate, name) for name in (*MATH, "pow")},
    "log": _log,
    "fabs": lambda x: abs(x * 1.0),
    "copysign": lambda x, sign: abs(x * 1.0) * (-1 if sign < 0 else 1),
    "hypot": lambda *sides: calculate("sqrt", sum(side * side for side in sides)),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}
#: By the id of each function of `math`, what replaces it.
FUNCTIONS: dict[int, Any] = {
    id(getattr(math, name)): _following(getattr(math, name), shim) for name, shim in _MATH.items()
}
