"""Every mend, with the vendors that need it. docs/checking.md gives the reasons."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from samestep.quirks.findings import CEREBRAS, XLA
from samestep.quirks.mends import control, indexing, layers, narrow, recurrent, tensors
from samestep.quirks.mends.experts.grouped import grouped_mm
from samestep.quirks.mends.recomputation import device_type


class Mend(NamedTuple):
    """One rewrite. Several may share a name, if they cure one fault.

    Attributes:
        rewrite: takes the call's arguments, and gives its result. It gives `NotImplemented`
            for a call that needs no mend, and so for any call of the same kind that it makes.
        calls: "cat" is a function or a method, and "F.pad" one that torch.nn.functional
            defines. "torch.compiler:is_compiling" is the path of one that no mode sees.
    """

    name: str
    vendors: tuple[str, ...]
    rewrite: Callable[..., Any]
    calls: tuple[str, ...]


def _left_to_the_adapter(*args: Any, **kwargs: Any) -> Any:
    """For calls that only the vendor's device makes, and only the vendor's package can mend."""
    return NotImplemented


_RNN = "torch.nn.modules.rnn"

_BOTH: dict[str, dict[str, Callable[..., Any]]] = {
    "traced-branches": {"torch.compiler:is_compiling": control.is_compiling},
    "uncompiled": {control.DYNAMO_SWITCH: control.without_dynamo},
    "causal-hint": {"torch.nn.modules.transformer:_detect_is_causal_mask": control.causal_hint},
    "checkpoint": {"torch.utils.checkpoint:_infer_device_type": device_type},
    "masked-assignment": {"__setitem__": indexing.fill_by_mask},
    "experts": {"_grouped_mm grouped_mm_fallback": grouped_mm},  # and `routing`, in the mender
}
_CEREBRAS: dict[str, dict[str, Callable[..., Any]]] = {
    "autocast": {"torch:autocast.__init__ torch:is_autocast_enabled": _left_to_the_adapter},
    "empty-cat": {"tensor": tensors.empty_on_the_host, "cat concat concatenate": tensors.cat},
    "bool-broadcast": {
        "mul __mul__": tensors.bool_product,
        "expand": tensors.expand_by_nothing,
        "__ior__": tensors.or_into,
        "__iand__": tensors.and_into,
    },
    "mixed-products": layers.PRODUCTS,
    "bytes": narrow.REWRITES,
    "float-fill": {"full": tensors.full},
    "one-hot": {"one_hot": tensors.one_hot},
    "recurrence": {
        f"{_RNN}:RNNBase.check_input": recurrent.check_input,
        f"{_RNN}:_VF.lstm": functools.partial(recurrent.past_the_casts, "lstm"),
        f"{_RNN}:_VF.gru": functools.partial(recurrent.past_the_casts, "gru"),
        **recurrent.REWRITES,
    },
}

MENDS = [
    Mend(name, vendors, rewrite, tuple(calls.split()))
    for vendors, table in (((XLA, CEREBRAS), _BOTH), ((CEREBRAS,), _CEREBRAS))
    for name, rewrites in table.items()
    for calls, rewrite in rewrites.items()
]
