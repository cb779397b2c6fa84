"""Rewrites that give an operator other operands, and then leave it to the vendor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samestep.utils.trees import map_tensors, tensors_in

_HALVES = (torch.bfloat16, torch.float16)


def in_float32(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch adds up 16-bit numbers in float32. In bfloat16, XLA's sum of ones stops at 256."""
    if (dtype := kwargs.get("dtype") or x.dtype) not in _HALVES:
        return NotImplemented
    args = map_tensors(lambda t: t.float() if t.dtype in _HALVES else t, (x.to(dtype), *args))
    result = op(*args, **{key: value for key, value in kwargs.items() if key != "dtype"})
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, result)


def of_integers(op: Any, x: Any, *numbers: Any) -> Any:
    """With a float among the numbers, for which the result must be of floats too."""
    if float not in map(type, numbers) or not isinstance(x, Tensor):
        return NotImplemented
    if x.is_floating_point() or x.is_complex():
        return NotImplemented
    return op(x.to(torch.get_default_dtype()), *numbers)


def on_one_device(op: Any, *args: Any, **kwargs: Any) -> Any:
    """With a tensor from the host, such as `torch.tensor(100.0)`."""
    tensors = list(tensors_in(args))
    if not any(tensor.is_cpu for tensor in tensors) or all(tensor.is_cpu for tensor in tensors):
        return NotImplemented
    device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
    return op(*map_tensors(lambda tensor: tensor.to(device), args), **kwargs)
