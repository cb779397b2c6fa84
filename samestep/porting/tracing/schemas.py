"""Infers an ATen operation's result shapes and its functional form, without any values."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.porting.ir.graph import TensorKind
from samestep.porting.tracing import guards, masking
from samestep.porting.tracing.refusal import Refusal
from samestep.porting.tracing.tensors import aten
from samestep.utils.ops import op_info


def require_followable(op: Any, name: str) -> None:
    if op_info(op).is_random:
        reason = f"draws random numbers with `{name}`, which no two backends draw alike."
        raise Refusal("operation", reason, guards.NO_RANDOM)
    if torch.Tag.dynamic_output_shape in op.tags and name != "index":
        raise masking.dynamic_shape(name)
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags or name.startswith("_fused"):
        reason = f"calls `{op}`, which cannot be followed."
        raise Refusal("operation", reason, "Use plain tensor operations.")


@functools.cache
def functional(op: Any) -> Any:
    """The form of an operation that returns what it would write."""

    def inputs(form: Any) -> list[str]:
        info = op_info(form)
        return [str(arg.type) for name, arg in info.arguments.items() if name not in info.out]

    packet = getattr(aten, op_info(op).name, None)
    forms = [getattr(packet, name) for name in packet.overloads()] if packet else []
    pure = [form for form in forms if not op_info(form).written]
    for form in sorted(pure, key=lambda form: len(inputs(form))):
        if inputs(form)[: len(inputs(op))] == inputs(op):
            return form
    fix = "Use a form that is not in place."
    raise Refusal("operation", f"calls `{op}`, which cannot be followed.", fix)


class _Shaped(NamedTuple):
    shape: Any
    stride: tuple[int, ...]
    dtype: torch.dtype


def described(value: Any) -> Any:
    """Arguments as `result_kinds` takes them: hashable, and without any tensor's values."""
    if isinstance(value, Tensor):
        return _Shaped(value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(described, value))
    return _Plain(type(value), value) if type(value) in (float, bool) else value


class _Plain(NamedTuple):
    """Keeps 1.0 and True from being taken for 1 in a cache."""

    cls: type
    value: Any


@functools.lru_cache(maxsize=1 << 14)
def result_kinds(op: Any, args: Any, kwargs: Any) -> list[tuple[TensorKind, tuple[int, ...]]]:
    """The kind and the strides of each result of an operation."""

    def example(value: Any) -> Any:
        if type(value) is _Shaped:
            return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")
        if type(value) is _Plain:
            return value.value
        return list(map(example, value)) if type(value) is tuple else value

    if op.overloadpacket in (aten.index_put, aten.copy, aten.fill):
        return [(TensorKind(tuple(args[0].shape), args[0].dtype), args[0].stride)]
    named = {key: example(value) for key, value in kwargs}
    if "device" in op_info(op).arguments:
        named["device"] = torch.device("meta")
    result = op(*example(args), **named)
    results = result if isinstance(result, list | tuple) else [result]
    return [(TensorKind(tuple(tensor.shape), tensor.dtype), tensor.stride()) for tensor in results]


@functools.cache
def foreach_rounds_factors() -> bool:
    values = torch.arange(1, 65, dtype=torch.bfloat16)
    together = [values.clone()]
    torch._foreach_mul_(together, 0.3337)
    return not torch.equal(together[0], values * 0.3337)
