"""Mends `torch.inference_mode`, in which a vendor cannot take a view of an older tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from samestep.utils.devices import is_recorded
from samestep.utils.trees import tensors_in

_WRITES = {"__setitem__"} | {
    f"__i{name}__"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


def must_leave(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call in inference mode is to run under `no_grad` instead, for the same numbers."""
    is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    written = list(tensors_in([args[:1] if is_in_place else (), kwargs.get("out")]))
    if any(map(Tensor.is_inference, written)):  # which only that mode may change
        return False
    return any(is_recorded(t) and not t.is_inference() for t in tensors_in((args, kwargs)))
