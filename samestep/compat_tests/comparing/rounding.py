"""Runs torch on the CPU with other rounding: each operation in float64, or a little off."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.utils.ops import named_arguments, op_info
from samestep.utils.trees import map_tensors, tensors_in

#: By how many of its own epsilons a result may move. Kernels add 16-bit numbers in float32.
JITTER = {torch.float64: 4, torch.float32: 4, torch.bfloat16: 1, torch.float16: 1}
# These only move or choose values. Leaving one out would widen the band, and no more.
_EXACT = """
    _local_scalar_dense _unsafe_view abs amax amin argmax argmin cat ceil clamp clamp_max clamp_min
    clone constant_pad_nd copy detach embedding empty_like fill flip floor full_like gather index
    index_select lift_fresh masked_fill masked_select max max_pool2d_with_indices maximum min
    minimum neg new_empty new_empty_strided new_full new_ones new_zeros ones_like relu repeat resize
    roll round select_backward set sign slice_backward sort stack threshold_backward topk tril triu
    trunc unsafe_split where zero zeros_like
""".split()  # noqa: SIM905


def jittered(tensor: Tensor, like: torch.dtype, generator: torch.Generator) -> Tensor:
    """`tensor`, moved as far as rounding to `like` might. Whole numbers stay, as indices must."""
    size = JITTER[like] * torch.finfo(like).eps
    noise = torch.empty_like(tensor, dtype=torch.float32).uniform_(-size, size, generator=generator)
    moved = torch.addcmul(tensor, tensor, noise).to(tensor.dtype)
    return torch.where(tensor == tensor.round(), tensor, moved)


def _rounds(tensor: Tensor) -> bool:
    return tensor.dtype in JITTER and tensor.layout is torch.strided and tensor.is_cpu


class OtherRounding(TorchDispatchMode):
    """Seed 0 computes in float64, and rounds each result once. Any other perturbs the results.

    Tensors keep their dtypes, so the program cannot tell.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.default_generator.clone_state().manual_seed(seed) if seed else None
        self.is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = op_info(func), kwargs or {}
        floats = list(filter(_rounds, tensors_in((args, kwargs))))
        is_exact = info.is_view or torch.Tag.inplace_view in func.tags or info.name in _EXACT
        is_cast = info.name == "_to_copy"
        if is_cast and floats:
            is_exact = kwargs.get("dtype", floats[0].dtype).itemsize >= floats[0].itemsize
        if self.is_paused or is_exact or info.is_random or not floats or info.out:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            if self._generator is None:
                return func(*args, **kwargs) if is_cast else _in_float64(func, args, kwargs, floats)
            result = func(*args, **kwargs)
            for tensor in filter(_rounds, tensors_in(result)):
                tensor.copy_(jittered(tensor, tensor.dtype, self._generator))
            return result


def _in_float64(func: Any, args: Any, kwargs: Any, floats: list[Tensor]) -> Any:
    info, dtypes = op_info(func), {tensor.dtype for tensor in floats}
    widen = functools.partial(map_tensors, lambda t: t.to(torch.float64) if _rounds(t) else t)
    wide_args, wide_kwargs = widen(args), widen(kwargs)
    if torch.float64 in dtypes:
        return func(*args, **kwargs)
    try:
        wide = func(*wide_args, **wide_kwargs)
    except RuntimeError:  # it has no such kernel, or will raise again
        return func(*args, **kwargs)
    is_plain = isinstance(wide, Tensor) and wide.dtype is torch.float64 and len(dtypes) == 1
    if is_plain and not info.written and "dtype" not in info.arguments:
        return wide.to(floats[0].dtype)
    result = func(*args, **kwargs)  # which shows the dtypes
    ours, theirs = (
        named_arguments(func, args, kwargs),
        named_arguments(func, wide_args, wide_kwargs),
    )
    narrow = tensors_in([result, [ours.get(name) for name in info.written]])
    exact = tensors_in([wide, [theirs.get(name) for name in info.written]])
    for tensor, values in zip(narrow, exact, strict=False):
        if _rounds(tensor) and tensor.shape == values.shape:
            tensor.copy_(values)
    return result
