"""Mends of the branches that Python takes around operations."""

from __future__ import annotations

import re
import sys
import traceback
from types import FrameType
from typing import Any

import torch
from torch import Tensor

_READS = {"all", "any", "item", "tolist", "equal", "allclose"}


def is_compiling() -> Any:
    """Libraries ask this before a shortcut that looks at values, such as `if mask.all()`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))  # noqa: SLF001
    caller = next(frame for frame in frames if not _is_wrapper(frame))
    if caller.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torch_xla"):
        return NotImplemented  # to torch itself it means that its own compiler is at work
    # Code that holds activations and reads no value takes no shortcut: True could change its math.
    tensors = (value for value in caller.f_locals.values() if isinstance(value, Tensor))
    computes = any(tensor.is_floating_point() for tensor in tensors)
    return NotImplemented if computes and _READS.isdisjoint(caller.f_code.co_names) else True


def _is_wrapper(frame: FrameType) -> bool:
    is_ours = frame.f_globals.get("__name__", "").startswith(__package__)
    return is_ours or bool(re.match(r"_?is_\w*(compiling|tracing)", frame.f_code.co_name))


#: Through this, a function of `torch.compile` turns Dynamo on.
DYNAMO_SWITCH = "torch._dynamo.eval_frame:" + (
    "_callback_from_stance" if hasattr(torch.compiler, "set_stance") else "set_eval_frame"
)


def without_dynamo(callback: Any) -> Any:
    """The vendor compiles the whole step, and Dynamo cannot follow its tensors."""
    return NotImplemented if callback is None else None


def causal_hint(mask: Any, is_causal: bool | None = None, size: int | None = None) -> Any:
    """torch's transformers read a mask to learn if it is causal. Applying it gives the same."""
    return False if mask is not None and is_causal is None else NotImplemented
