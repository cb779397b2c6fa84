"""Gives each rank its own rows of the noise and the statistics that one device would have had.

A draw for this rank's examples is made for the whole batch, and then cut. So the ranks' RNGs stay
where one device's would be, and a draw that belongs to no example is the same on all of them.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from samestep.loop.batch_norm import GlobalBatchNorm
from samestep.scripts.placement import Original
from samestep.scripts.state import ScriptRun
from samestep.utils.trees import map_tensors, tensors_in

# Every other random function of torch's, dropout included, ends in one of these.
_DRAWS = """
    bernoulli_.Tensor bernoulli_.float cauchy_ exponential_ geometric_ log_normal_ normal_ random_
    random_.from random_.to uniform_ normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor
    binomial multinomial native_dropout poisson _sample_dirichlet _standard_gamma
""".split()  # noqa: SIM905
#: numpy's functions, with the position of `size`. None means that the arguments are the size.
NUMPY_DRAWS = {"rand": None, "randn": None, "random": 0, "standard_normal": 0}
NUMPY_DRAWS |= dict.fromkeys(("beta", "binomial", "normal", "randint", "uniform"), 2)

_libraries: list[torch.library.Library] = []  # their kernels last as long as they do
_thread = threading.local()


def register_kernels(run: ScriptRun) -> None:
    """Meet the draws just above the device's own kernels, which costs other operators nothing."""
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for path in _DRAWS:
        name, _, overload = path.partition(".")
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        library.impl(path, functools.partial(_draw, run, op), "BackendSelect", with_keyset=True)


def _draw(run: ScriptRun, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    below = keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)  # noqa: SLF001
    name, tensors = op.overloadpacket.__name__, list(tensors_in(args))
    if getattr(_thread, "is_drawing", False) or run.is_forked or tensors[0].is_meta:
        return op.redispatch(below, *args, **kwargs)
    _thread.is_drawing = True
    try:
        shape = tuple(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
        axis = run.shares.axis_of_examples(name, shape)
        if axis is None or (name == "multinomial" and axis == len(shape) - 1):
            return op.redispatch(below, *args, **kwargs)
        ranks, rank, rows = run.backend.world_size, run.backend.rank, shape[axis]
        wide = map_tensors(lambda tensor: _tiled(tensor.expand(shape), axis, ranks), args)
        drawn = op.redispatch(below, *wide, **kwargs)
        own = map_tensors(lambda tensor: tensor.narrow(axis, rank * rows, rows), drawn)
        return args[0].copy_(own) if name.endswith("_") else map_tensors(torch.clone, own)
    finally:
        _thread.is_drawing = False


def _tiled(tensor: Tensor, axis: int, times: int) -> Tensor:
    """In the same layout, since a generator fills memory in order."""
    shape = [size * times if n == axis else size for n, size in enumerate(tensor.shape)]
    order = sorted(range(tensor.ndim), key=lambda n: -tensor.stride()[n])
    wide = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)
    wide.unflatten(axis, (times, -1)).copy_(tensor.unsqueeze(axis))
    return wide


def numpy_draw(run: ScriptRun, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    place = NUMPY_DRAWS[original.__name__]
    options = () if place is None else args[:place]
    size = args if place is None else kwargs.get("size", next(iter(args[place:]), None))
    others = (*options, *(value for name, value in kwargs.items() if name != "size"))
    if size is None or run.is_forked or any(map(np.ndim, others)):
        return original(*args, **kwargs)
    shape = tuple(map(int, np.atleast_1d(size)))
    if (axis := run.shares.axis_of_examples(f"numpy.{original.__name__}", shape)) is None:
        return original(*args, **kwargs)
    ranks = run.backend.world_size
    wide = tuple(length * ranks if n == axis else length for n, length in enumerate(shape))
    if place is None:
        drawn = original(*wide)
    elif "size" in kwargs:
        drawn = original(*args, **kwargs | {"size": wide})
    else:
        drawn = original(*options, wide, *args[place + 1 :], **kwargs)
    return np.split(drawn, ranks, axis)[run.backend.rank].copy()


def attention(run: ScriptRun, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A GPU's fused kernels would draw their masks out of sight."""
    drops = kwargs.get("dropout_p", next(iter(args[4:]), 0))
    with sdpa_kernel(SDPBackend.MATH) if drops else contextlib.nullcontext():
        return original(*args, **kwargs)


def compile_with_torchs_rng(
    run: ScriptRun, original: Original, /, *args: Any, **kwargs: Any
) -> Any:
    import torch._inductor.config as inductor

    inductor.fallback_random = True
    return original(*args, **kwargs)


def batch_norm(run: ScriptRun, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("training", next(iter(args[5:]), False)) or run.is_forked:
        return original(*args, **kwargs)
    return _training_batch_norm(run, original, *args, **kwargs)


@torch._disable_dynamo  # noqa: SLF001
def _training_batch_norm(run: ScriptRun, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    shape = tuple((args[0] if args else kwargs["input"]).shape)
    if run.shares.axis_of_examples("batch_norm", shape) is None:
        return original(*args, **kwargs)
    return GlobalBatchNorm(run.backend).batch_norm(*args, **kwargs)


def note_autocast(run: ScriptRun, original: Original, context: Any) -> Any:
    if context._enabled and run.backend.world_size > 1:  # noqa: SLF001
        run.shares.audit.expect_rounding()
    return original(context)
