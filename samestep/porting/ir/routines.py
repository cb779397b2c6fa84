"""Runs part of a graph as straight-line code on a device, where every number is a 0-dim tensor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.porting.ir.graph import COMPARISONS, NUMBER_OPS, Node, in_order, substituted
from samestep.porting.ir.rewrites import ON_NUMBERS, REWRITES
from samestep.utils.ops import op_info

_NARROW = (torch.bfloat16, torch.float16)
_PORTABLE = {torch.float64: torch.float32, torch.int8: torch.int32, torch.uint8: torch.int32}
_STRUCTURAL: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,  # every result is given its instruction's dtype
    "item": lambda x: x.reshape(()),
    "pick": operator.getitem,
}
_ALIASING = ("given", "item", "fill", "cast", "float")


class _Register(NamedTuple):
    """An earlier result, and the dtype in which an instruction wants it."""

    position: int
    dtype: torch.dtype | None


class _Instruction(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[Any, ...]
    dtype: torch.dtype | None  # of its result


def dtype_of(kind: Any, float64: bool) -> torch.dtype:
    """The dtype for a value of `kind`. A device without `float64` lacks 8-bit integers too."""
    numbers = {float: torch.float64, int: torch.int64, bool: torch.bool}
    dtype = numbers[kind] if isinstance(kind, type) else kind.dtype
    return dtype if float64 else _PORTABLE.get(dtype, dtype)


def name_of(op: Any) -> str:
    return op if isinstance(op, str) else op.overloadpacket.__name__


def is_pointwise(node: Node) -> bool:
    """Whether a node works on numbers, or does the same to each element."""
    return isinstance(node.op, str) or torch.Tag.pointwise in node.op.tags


class Routine:
    """Computes `outputs` from the nodes that are `given`, and equals any that does the same.

    Args:
        any_shape: all its tensors have one shape, which it learns only when it is called.

    Attributes:
        inputs: those of the given nodes that it reads, in the order that it numbers them.
    """

    def __init__(
        self, outputs: Sequence[Node], given: Any, float64: bool, any_shape: bool = False
    ) -> None:
        self.inputs: list[Node] = []
        self._float64, self._any_shape = float64, any_shape
        self._positions: dict[Node, int] = {}
        code: list[_Instruction] = []
        last_reads: dict[int, int] = {}
        for node in in_order(outputs, given):
            if node.op == "const" and node not in outputs:
                continue
            if node in given:
                code.append(_Instruction("given", (len(self.inputs),), (), None))
                self.inputs.append(node)
            else:
                code.append(self._instruction(node))
                read = (self._positions[arg] for arg in node.inputs if arg in self._positions)
                last_reads |= dict.fromkeys(read, len(code) - 1)
            self._positions[node] = len(code) - 1
        self._code = tuple(code)
        self._results = tuple(self._positions[node] for node in outputs)
        self._spent: list[list[int]] = [[] for _ in code]  # on XLA, a live tensor is an output
        for position in last_reads.keys() - set(self._results):
            self._spent[last_reads[position]].append(position)
        self._positions.clear()

    @property
    def form(self) -> Any:
        """Equal for routines that do the same to their inputs."""
        return self._code, self._results

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Routine) and self.form == other.form

    def __hash__(self) -> int:
        return hash(self.form)

    def __call__(
        self, read: Callable[[int], Tensor], device: torch.device, shape: Any = None
    ) -> list[Tensor]:
        """The outputs, none of which shares memory with an input. `read` gives each input."""
        registers: list[Any] = [None] * len(self._code)
        fetch = functools.partial(_fetched, registers)
        for position, (op, args, kwargs, dtype) in enumerate(self._code):
            if op == "given":
                value = read(args[0])
            elif op == "fill":
                size = shape if args[1] is None else args[1]
                value = _filled(fetch(args[0]), size, dtype, device)
            else:
                value = _function(op, device)(*map(fetch, args), **{k: fetch(v) for k, v in kwargs})
            registers[position] = (
                value if dtype is None or value.dtype == dtype else value.to(dtype)
            )
            for spent in self._spent[position]:
                registers[spent] = None
        outputs = ((registers[position], self._code[position].op) for position in self._results)
        return [value.clone() if _may_alias(op) else value for value, op in outputs]

    def _instruction(self, node: Node) -> _Instruction:
        several = type(node.kind) is tuple
        op, dtype = node.op, None if several else dtype_of(node.kind, self._float64)
        if op == "const":
            return _Instruction("fill", (node.args[0], ()), (), dtype)
        if op == "fill":
            shape = None if self._any_shape and node.kind.shape else node.kind.shape
            return _Instruction(op, (self._operand(node.args[0], None), shape), (), dtype)
        if op == "select":
            sides = (self._operand(side, dtype) for side in node.args[1:])
            return _Instruction(op, (self._operand(node.args[0], None), *sides, dtype), (), dtype)
        if op in ("item", "cast"):
            op = "cast" if op == "cast" or not node.args[0].kind.shape else op
            return _Instruction(op, (self._operand(node.args[0], None),), (), dtype)
        if op in NUMBER_OPS:
            kinds = {value.kind for value in (node, *node.inputs)}
            common = dtype_of(float if float in kinds else int, self._float64)
            operands = (self._operand(arg, common) for arg in node.args)
            return _Instruction(op, (common, *operands), (), dtype)
        dtypes = [value.dtype for value in (node, *node.inputs) if value.dtype is not None]
        floats = any(used.is_floating_point for used in dtypes)
        wide = torch.float64 if torch.float64 in dtypes and self._float64 else torch.float32
        # The original rounds only once, where a rewrite has several operations.
        widens = name_of(op) in REWRITES and name_of(op) not in COMPARISONS and not several

        def operand(arg: Node) -> Any:
            if arg.is_number:
                return self._operand(arg, wide if floats or arg.kind is float else None)
            return self._operand(arg, wide if widens and arg.dtype in _NARROW else None)

        args, kwargs = substituted((node.args, node.kwargs), operand)
        kwargs = tuple(
            (k, dtype if k == "dtype" and v is not None and dtype else v) for k, v in kwargs
        )
        return _Instruction(op, args, kwargs, dtype)

    def _operand(self, node: Node, dtype: torch.dtype | None) -> Any:
        return node.args[0] if node.op == "const" else _Register(self._positions[node], dtype)


def _fetched(registers: list[Any], arg: Any) -> Any:
    if type(arg) is _Register:
        value = registers[arg.position]
        return value if arg.dtype is None or arg.dtype == value.dtype else value.to(arg.dtype)
    return [_fetched(registers, item) for item in arg] if type(arg) is tuple else arg


def _may_alias(op: Any) -> bool:
    return op in _ALIASING or (not isinstance(op, str) and op.is_view)


def _filled(value: Any, shape: Any, dtype: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype).expand(shape) if len(shape) else value.to(dtype)
    value = float(value) if dtype.is_floating_point else value
    return torch.full(shape, value, dtype=dtype, device=device)


@functools.cache
def _function(op: Any, device: torch.device) -> Callable[..., Any]:
    def tensor(value: Any, dtype: torch.dtype) -> Tensor:
        return value if isinstance(value, Tensor) else _filled(value, (), dtype, device)

    if op == "select":
        return lambda test, yes, no, dtype: torch.where(
            tensor(test, torch.bool), tensor(yes, dtype), tensor(no, dtype)
        )
    if op in NUMBER_OPS:
        return lambda dtype, first, *others: ON_NUMBERS[op](tensor(first, dtype), *others)
    if isinstance(op, str):
        return _STRUCTURAL[op]
    if name_of(op) in REWRITES:
        return REWRITES[name_of(op)]
    if "linalg" in name_of(op):  # on a side that is not taken, these must not raise for NaN
        return functools.partial(_on_finite, op)
    if "device" in op_info(op).arguments:
        return functools.partial(op, device=device)
    return op


def _on_finite(op: Any, matrix: Tensor, *args: Any, **kwargs: Any) -> Any:
    finite = matrix.isfinite().all()
    result = op(torch.where(finite, matrix, torch.zeros_like(matrix)), *args, **kwargs)

    def marked(output: Tensor) -> Tensor:
        if not output.is_floating_point():
            return output
        return torch.where(finite, output, torch.full_like(output, torch.nan))

    return marked(result) if isinstance(result, Tensor) else [*map(marked, result)]
