"""Traces a function of flat tensors of any length, into what it leaves in each entry."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from samestep.engine.fusion import operations
from samestep.engine.fusion.operations import NARROW, TYPES
from samestep.engine.torch_internals import arguments_with_defaults

_LIKELY_LENGTH = 1031  # a prime, so that nothing is assumed to divide it
_MOST_STAGES = 30  # each is a pass that repeats the work of those before it


class Lacking(Exception):
    """The function does something that no kernel can."""


class BySize(Exception):
    """What the function does depends on the length of its tensors."""


class Signature(NamedTuple):
    """All that one kernel is specific to. Lengths and the values of scalars are not.

    `function` takes one parameter's operands, and then the scalars that all parameters share. It
    may write to the operands, and may return a 0-dim tensor.
    """

    function: Callable[..., Tensor | None]
    device: torch.device
    vectors: tuple[bool, ...]  # which operands have the first one's shape. The others are 0-dim
    dtypes: tuple[torch.dtype, ...]  # of the operands, then of the shared scalars


@dataclass(eq=False)
class Value:
    """One number: `code` is a C expression of `args`, or names how `reduces` combines entries."""

    code: str
    dtype: torch.dtype
    args: Sequence[Value] = ()
    source: int | None = None  # the function's argument that it is read from
    varies: bool = False  # from one entry to the next
    reduces: Value | None = None
    stage: int = field(init=False)  # how many passes over the entries it must wait for

    def __post_init__(self) -> None:
        self.varies = self.varies or any(arg.varies for arg in self.args)
        waits = [self.reduces.stage + 1] if self.reduces else [arg.stage for arg in self.args]
        self.stage = max(waits, default=0)


class Trace(NamedTuple):
    """What the function writes, by the operand's place, and what it returns."""

    writes: dict[int, Value]
    result: Value | None
    coarsest: torch.dtype  # in which it does any arithmetic


_COUNT = Value("row->count", torch.int64)


def trace(signature: Signature) -> Trace:
    """Raises `Lacking`, or whatever keeps the function from being traced."""
    from torch.fx.experimental.proxy_tensor import make_fx

    if odd := set(signature.dtypes) - TYPES.keys():
        raise Lacking(str(odd.pop()))
    vectors = [*signature.vectors, *[False] * (len(signature.dtypes) - len(signature.vectors))]
    examples = [
        torch.empty((_LIKELY_LENGTH,) * is_vector, dtype=dtype, device="cpu")
        for is_vector, dtype in zip(vectors, signature.dtypes, strict=True)
    ]
    module = make_fx(lambda *it: [signature.function(*it)], tracing_mode="symbolic")(*examples)
    nodes = list(module.graph.nodes)
    length = nodes[0].meta["val"].shape[0]
    inputs = [
        Value("", dtype, source=place, varies=vectors[place])
        for place, dtype in enumerate(signature.dtypes)
    ]
    reader = _Reader(module, length, dict(zip(nodes, ([it] for it in inputs), strict=False)))
    for node in nodes[len(inputs) : -1]:
        reader.read(node)
    if not isinstance(length, torch.SymInt) or length.node.shape_env.guards:
        raise BySize
    finals = (reader.value(node) for node in nodes[: len(inputs)])
    writes = {place: it for place, it in enumerate(finals) if it is not inputs[place]}
    if any(place >= len(signature.vectors) for place in writes):
        raise Lacking("a write to an option")
    if any(cell[0].stage > _MOST_STAGES for cell in reader.cells.values()):
        raise Lacking(f"a chain of more than {_MOST_STAGES} reductions")
    (result,) = nodes[-1].all_input_nodes or [None]
    return Trace(writes, result and reader.value(result), reader.coarsest)


class _Reader:
    """Gives each node a cell with its value. Views share a cell, so in-place writes reach them."""

    def __init__(
        self, module: fx.GraphModule, length: Any, cells: dict[fx.Node, list[Value]]
    ) -> None:
        self._module, self._length, self.cells = module, length, cells
        self.coarsest = torch.float64

    def value(self, arg: Any) -> Value:
        return self.cells[arg][0] if isinstance(arg, fx.Node) else _constant(arg)

    def read(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            if (constant := getattr(self._module, str(node.target))).numel() != 1:
                raise Lacking("a constant of several entries")
            self.cells[node] = [_cast(_constant(constant.item()), constant.dtype)]
            return
        full_name = getattr(node.target, "overloadpacket", node.target).__name__  # type: ignore[union-attr]
        name, given = full_name.rstrip("_"), arguments_with_defaults(node)
        result = _example(node)
        if result is None or result.dtype not in TYPES or "out" in given:
            raise Lacking(name)
        if self._entries(node) is None:
            raise Lacking(f"{name} along a dimension")
        if name in operations.VIEWS and _example(node.args[0]).dtype == result.dtype:
            self.cells[node] = self.cells[node.args[0]]  # type: ignore[index]
            return
        if name in ("sym_size", "sym_numel"):
            value = _COUNT
        elif name in _REDUCTIONS and "other" not in given and self._entries(node) == 1:
            value = self._reduction(name, given, result.dtype)
        else:
            value = self._by_entry(name, given, result.dtype)
        self.cells[node] = [] if name == full_name else self.cells[node.args[0]]  # type: ignore[index]
        self.cells[node][:] = [_cast(value, result.dtype)]

    def _entries(self, node: fx.Node) -> Any:
        """1 or the length, and None for any other number. It adds no guard."""
        sizes = [str(it) for it in getattr(node.meta["val"], "shape", ()) if str(it) != "1"]
        return {(): 1, (str(self._length),): "all"}.get(tuple(sizes))

    def _by_entry(self, name: str, given: dict[str, Any], dtype: torch.dtype) -> Value:
        name = {"max": "maximum", "min": "minimum"}.get(name, name)
        if name == "clamp":
            given = {key: it for key, it in given.items() if it is not None}
            name = name if len(given) == 3 else f"clamp_{list(given)[1]}"
        if mode := given.pop("rounding_mode", None):
            name = f"{name} {mode}"
        if name == "nan_to_num":
            limit = torch.finfo(dtype).max if dtype.is_floating_point else 0
            usual = {"nan": 0, "posinf": limit, "neginf": -limit}
            given |= {key: it for key, it in usual.items() if given[key] is None}
        args = [*given.values(), 1]  # Python's operators have no `alpha`
        if name in operations.TESTS:
            code, common = operations.TESTS[name], _promoted(args[:-1])
            return _apply(code, torch.bool, *(_cast(self.value(it), common) for it in args[:-1]))
        table = operations.ARITHMETIC | ({} if dtype.is_floating_point else operations.ON_INTEGERS)
        code = table.get(name, "")
        if name == "pow" and isinstance(args[1], int | float):
            code = operations.POWERS.get(args[1], code)
        if name == "bitwise_not" and dtype == torch.bool:
            code = "!{0}"
        if name == "div" and not dtype.is_floating_point:  # older tracers mistake its dtype
            raise Lacking("a true division of integers")
        if not code or given.get("decimals"):
            raise Lacking(name)
        if dtype in NARROW and any(sign in code for sign in "+-*/("):
            self.coarsest = dtype
        chooser, wide = {"where": 0, "masked_fill": 1}.get(name), _computed_in(dtype)
        values = {
            place: self.value(arg) if place == chooser else _cast(self.value(arg), wide)
            for place, arg in enumerate(args)
            if f"{{{place}}}" in code
        }
        renumbered = (f"{{{sum(it < place for it in values)}}}" for place in range(len(args)))
        return _apply(code.format(*renumbered, f="{f}"), wide, *values.values())

    def _reduction(self, name: str, given: dict[str, Any], dtype: torch.dtype) -> Value:
        if self._entries(given["self"]) == 1:
            raise Lacking(f"{name} of one number")
        if self.value(given["self"]).dtype in (torch.int32, torch.int64):  # totals are doubles
            raise Lacking(f"{name} of wide integers")
        wide = _computed_in(dtype)
        self.coarsest = dtype if dtype in NARROW else self.coarsest
        entries = self.value(given["self"])
        if name == "count_nonzero":
            entries = _cast(entries, torch.bool)
        entries = _cast(entries, wide)
        if name == "dot":
            entries = _apply("{0} * {1}", wide, entries, _cast(self.value(given["tensor"]), wide))
        if name == "linalg_vector_norm":
            return _norm(entries, given["ord"])
        if name in ("var", "std"):
            correction = given.get("correction", given.get("unbiased"))
            variance = _variance(entries, 1 if correction is None else float(correction))
            return _apply("sqrt{f}({0})", wide, variance) if name == "std" else variance
        return _mean(entries) if name == "mean" else _reduced(_REDUCTIONS[name], entries)


_REDUCTIONS = {
    **dict.fromkeys("sum mean dot count_nonzero linalg_vector_norm var std".split(), "SUM"),  # noqa: SIM905
    **dict.fromkeys(["max", "amax", "any"], "LARGER"),
    **dict.fromkeys(["min", "amin", "all"], "SMALLER"),
}


def _reduced(combine: str, entries: Value) -> Value:
    return Value(combine, entries.dtype, reduces=entries)


def _mean(entries: Value, correction: float = 0) -> Value:
    count = _apply("LARGER({0} - {1}, 0)", entries.dtype, _COUNT, _constant(correction))
    return _apply("{0} / {1}", entries.dtype, _reduced("SUM", entries), count)


def _variance(entries: Value, correction: float) -> Value:
    squares = _apply("({0} - {1}) * ({0} - {1})", entries.dtype, entries, _mean(entries))
    return _mean(squares, correction)


def _norm(entries: Value, order: float) -> Value:
    dtype, sizes = entries.dtype, _apply("fabs{f}({0})", entries.dtype, entries)
    if math.isinf(order):
        return _reduced("LARGER" if order > 0 else "SMALLER", sizes)
    if order in (0, 1):
        return _reduced("SUM", sizes if order else _apply("{0} != 0", dtype, entries))
    if order == 2:
        return _apply("sqrt{f}({0})", dtype, _reduced("SUM", _apply("{0} * {0}", dtype, entries)))
    powers = _apply("pow{f}({0}, {1})", dtype, sizes, _cast(_constant(order), dtype))
    root = _cast(_constant(1 / order), dtype)
    return _apply("pow{f}({0}, {1})", dtype, _reduced("SUM", powers), root)


def _apply(code: str, dtype: torch.dtype, *args: Value) -> Value:
    code = code.replace("{f}", "f" if dtype == torch.float32 else "")
    return Value(f"({code}) != 0" if dtype == torch.bool else code, dtype, args)


def _cast(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    return _apply(f"round_{NARROW[dtype]}({{0}})" if dtype in NARROW else "{0}", dtype, value)


def _constant(number: Any) -> Value:
    if isinstance(number, int):
        return Value(f"{number:d}LL", torch.int64)
    if not isinstance(number, float):
        raise Lacking(f"a {type(number).__name__} as a number")
    return Value(repr(number).replace("inf", "INFINITY").replace("nan", "NAN"), torch.float64)


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in NARROW else dtype


def _example(arg: Any) -> Any:
    """A real tensor that is promoted as `arg` is."""
    value = arg.meta.get("val") if isinstance(arg, fx.Node) else arg
    if isinstance(value, Tensor):
        return torch.empty((1,) * value.ndim, dtype=value.dtype, device="cpu")
    for kinds, dtype in (
        (int | torch.SymInt, torch.int64),
        (float | torch.SymFloat, torch.float64),
    ):
        if isinstance(value, kinds):
            return torch.empty((), dtype=dtype, device="cpu")
    return None


def _promoted(args: Sequence[Any]) -> torch.dtype:
    examples = [_example(it) if isinstance(it, fx.Node) else it for it in args]
    dtype: torch.dtype = torch.result_type(examples[0], examples[-1])
    return dtype
