"""Describes a call of an operator by whatever a vendor may treat differently."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.quirks.rewrites.indexing import has_mask
from samestep.quirks.rewrites.scattering import fills_rows
from samestep.utils.ops import op_info

_IGNORED = ("device", "layout", "pin_memory", "non_blocking", "memory_format", "generator")
_CHOOSERS = ("condition", "index", "indices", "mask", "offsets", "target")
_PLAIN = "float32"


class Form(NamedTuple):
    """A call without its values and sizes. Its features are short phrases, such as "in place".

    Attributes:
        options: the features that ask the vendor for more than the plainest call does.
        details: the rest, such as ranks and default arguments.
        caller: the function that Python called, which may be made of several operators.
    """

    operator: str
    options: frozenset[str]
    details: frozenset[str]
    caller: str = ""

    @property
    def features(self) -> frozenset[str]:
        return self.options | self.details | {f"called by {self.caller}"}


@functools.cache
def plain_name(op: Any) -> str:
    """One name for an operator and its in-place and foreach forms."""
    name = op_info(op).name.removeprefix("_foreach_")
    name = name.strip("_") if name.startswith("__") else name
    return name if op.namespace == "aten" else f"{op.namespace}::{name}"


def form_of(op: Any, given: Mapping[str, Any], caller: str = "") -> Form:
    """The form of a call, whose arguments are `given` by name."""
    features: dict[str, bool] = {}
    info, dtypes = op_info(op), set()
    needs_gradients = False
    for name, argument in info.arguments.items():
        value = given.get(name, argument.default_value)
        values = value if isinstance(value, list | tuple) else [value]
        if name in _IGNORED or name in info.out:
            continue
        if not (tensors := [item for item in values if isinstance(item, Tensor)]):
            features.update(_of_an_option(name, value, argument))
            continue
        features.update(_of_tensors(name, tensors, argument))
        dtypes |= {_family(tensor.dtype) for tensor in tensors if name not in _CHOOSERS}
        needs_gradients |= any(tensor.requires_grad for tensor in tensors)
    options = {
        "in place": info.is_in_place,
        "with out=": bool(info.out),
        "over lists": info.name.startswith("_foreach_"),
        "mixed dtypes": len(dtypes) > 1,
    }
    features.update({feature: True for feature, holds in options.items() if holds})
    if needs_gradients and torch.is_grad_enabled():
        features["with gradients"] = False
    features.update(_of_shapes(op, given))
    asked = frozenset(feature for feature, is_option in features.items() if is_option)
    return Form(
        plain_name(op), asked, frozenset(features) - asked, caller.partition(".")[0].strip("_")
    )


_Features = Iterator[tuple[str, bool]]  # each with whether it is an option


def _family(dtype: torch.dtype) -> str:
    if dtype in (torch.bfloat16, torch.float16):
        return "16-bit floats"
    if dtype.is_floating_point or dtype.is_complex:
        return str(dtype).removeprefix("torch.")
    return "bools" if dtype is torch.bool else "integers"


def _of_tensors(name: str, tensors: Sequence[Tensor], argument: Any) -> _Features:
    for tensor in tensors:
        family = _family(tensor.dtype)
        yield f"{name} of {family}", family != _PLAIN
        yield f"{name} {tensor.ndim}-D" if tensor.ndim < 4 else f"{name} over 3-D", False
        if tensor.layout is not torch.strided:
            yield f"{name} sparse", True
        if not tensor.numel():
            yield f"{name} empty", True
    if str(argument.type).startswith("Optional"):
        yield f"with {name}", True


def _of_an_option(name: str, value: Any, argument: Any) -> _Features:
    has_default, type_name = argument.has_default_value(), str(argument.type)
    is_set = not has_default or value != argument.default_value
    if value is None:
        yield f"without {name}", False
    elif isinstance(value, torch.dtype):
        yield f"{name} of {_family(value)}", _family(value) != _PLAIN
    elif isinstance(value, str) or (isinstance(value, bool) and "bool" in type_name):
        yield f"{name}={value}", is_set
    else:
        if has_default and is_set and "dim" not in name:
            yield f"with {name}", "int" not in type_name.lower()
        if not has_default and ("Tensor" in type_name or "number" in type_name):
            yield f"{name} a number", True
        for number in value if isinstance(value, list | tuple) else [value]:
            if isinstance(number, int | float):
                yield f"{name} {_magnitude(number)}", False


def _magnitude(number: float) -> str:
    if number in (0, 1, 2) or number != number or abs(number) == float("inf"):
        return f"is {number:g}"
    return "negative" if number < 0 else "positive"


def _of_shapes(op: Any, given: Mapping[str, Any]) -> _Features:
    if torch.Tag.pointwise in op.tags:
        shapes = {value.shape for value in given.values() if isinstance(value, Tensor)}
        yield "broadcast" if len(shapes) > 1 else "equal shapes", False
    indices, values = given.get("indices", ()), given.get("values")
    is_masked = isinstance(indices, list | tuple) and has_mask(indices)
    if is_masked and (values is None or not fills_rows(given["self"], indices, values)):
        yield "by a mask", True
