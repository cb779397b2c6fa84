"""Mends casts to 8-bit integers, which a wafer lacks, where the result is only widened again.

That is how models round to bytes, and fake a quantization. The cast gives a real 8-bit tensor, and
notes its values in int32. Calls that widen it take those, so it never enters the graph. Any other
use is refused as before.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from samestep.quirks.findings import Finding
from samestep.quirks.host_tensors import HOST_DEVICE
from samestep.quirks.operations import GENERAL
from samestep.utils.callers import Site, calling_site
from samestep.utils.modes import unseen
from samestep.utils.torch_internals import version_of

_KEPT = "A tensor of 8-bit integers that outlives the step"
_LOWEST = {torch.uint8: 0, torch.int8: -128}


class _Values(NamedTuple):
    wide: Tensor
    version: int
    site: Site


_values = WeakTensorKeyDictionary()


def _wide(tensor: Any) -> Tensor | None:
    known = _values.get(tensor) if _values and isinstance(tensor, Tensor) else None
    with unseen():
        return known.wide if known and known.version == version_of(tensor) else None


def cast(input: Tensor, dtype: Any) -> Any:
    if not isinstance(dtype, torch.dtype) or input.dtype is dtype:
        return NotImplemented
    if dtype not in _LOWEST:
        return NotImplemented if (wide := _wide(input)) is None else wide.to(dtype, copy=True)
    if input.dtype in _LOWEST or input.is_complex() or input.device is HOST_DEVICE:
        return NotImplemented
    wide = (input.detach().int() - _LOWEST[dtype]) % 256 + _LOWEST[dtype]
    with unseen():
        result = input.detach().to(dtype)
        _values[result] = _Values(wide, version_of(result), calling_site())
    return result


def _with_a_float(name: str, input: Any, other: Any) -> Any:
    """Arithmetic whose result is of floats."""
    is_float = type(other) is float or (isinstance(other, Tensor) and other.is_floating_point())
    if (wide := _wide(input)) is None or not (is_float or (name == "div" and type(other) is int)):
        return NotImplemented
    return getattr(wide, name)(other)


def outliving(device_type: str) -> list[Finding]:
    """As a step ends, one for each 8-bit result that is still alive, and so would be sent."""
    with unseen():
        sites = [known.site for known in _values.values() if known.wide.device.type == device_type]
    _values.clear()
    return [GENERAL["uint8"]._replace(subject=_KEPT).finding(site) for site in sites]


REWRITES: dict[str, Callable[..., Any]] = {
    "to type": cast,
    **{
        name: partial(cast, dtype=dtype)
        for name, dtype in {
            "byte": torch.uint8,
            "char": torch.int8,
            "float": torch.float32,
            "bfloat16": torch.bfloat16,
            "int": torch.int32,
            "long": torch.int64,
        }.items()
    },
    **{f"{name} __{name}__": partial(_with_a_float, name) for name in ("add", "sub", "mul")},
    "div __truediv__": partial(_with_a_float, "div"),
}
