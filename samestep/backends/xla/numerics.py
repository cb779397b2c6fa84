"""Keeps XLA from changing the precision of an optimizer's arithmetic, or undoing a checkpoint.

A TPU multiplies float32 matrices in bfloat16 unless a process-wide switch says otherwise. torch_xla
reads that switch when it lowers a graph, and not as it records an operation. So setting it around
an update would reach either the model too, or nothing. Each kind of product is lowered once on its
own instead, with the switch on, and later graphs call the result.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_model as xm
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from samestep.quirks.mends.recomputation import Recomputation

_XLAC = torch_xla._XLAC  # noqa: SLF001 (the public switch logs a warning at every use)
_PRODUCTS = {
    *("matmul", "__matmul__", "__rmatmul__", "linalg_matmul", "mm", "bmm", "mv", "dot", "inner"),
    *("addmm", "addbmm", "baddbmm", "addmv", "linear", "einsum", "tensordot", "linalg_multi_dot"),
    *("matrix_power", "linalg_matrix_power", "conv1d", "conv2d", "conv3d", "convolution"),
}
set_precision = _XLAC._xla_set_mat_mul_precision  # noqa: SLF001
_switch = threading.Lock()


def keep_rounded(tensor: Tensor) -> None:
    """Keep XLA from cancelling the cast that made `tensor` against one that widens it again."""
    xm.optimization_barrier_([tensor])


class XLARecomputation(Recomputation):
    """Recomputes with the same random draws and autocast, behind an optimization barrier."""

    def __init__(self, function: Callable[..., Any]) -> None:
        device = str(torch_xla.device())  # autograd's thread may have another
        seed, dtype = xm.get_rng_state(device), torch.get_autocast_dtype("xla")
        enabled = torch.is_autocast_enabled("xla")

        def again(*args: Any, **kwargs: Any) -> Any:
            with xm.fork_rng(device), torch.autocast("xla", dtype, enabled):
                xm.set_rng_state(seed, device)
                return function(*map(_behind_a_barrier, args), **kwargs)

        super().__init__(again)


def _behind_a_barrier(value: Any) -> Any:
    """XLA would merge a recomputation with the original, and keep the activations after all."""
    if isinstance(value, Tensor) and value.device.type == "xla":
        xm.optimization_barrier_([value := value.clone()])
    return value


@dataclass(frozen=True)
class _Operand:
    shape: torch.Size


@dataclass(frozen=True)
class _CallKey:
    """A call without its tensors' values. A `tree` has no hash, so its text stands in."""

    function: Callable[..., Tensor]
    leaves: tuple[Any, ...]
    structure: str
    tree: Any = field(compare=False)


class ExactProducts(TorchFunctionMode):
    """Records matrix products of float32 tensors at XLA's highest precision."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(getattr(func, "overloadpacket", func), "__name__", "")
        if name in _PRODUCTS:
            function, target = _einsum if name == "einsum" else func, kwargs.get("out")
        elif name.removesuffix("_") in _PRODUCTS:
            function, target = getattr(torch, name[:-1]), args[0]
        else:
            return func(*args, **kwargs)
        result = _exact(function, args, {k: v for k, v in kwargs.items() if k != "out"})
        if result is None or (target is not None and target.shape != result.shape):
            return func(*args, **kwargs)
        return result if target is None else target.copy_(result)


def _einsum(equation: str, *operands: Any, **options: Any) -> Tensor:
    """As torch's matmuls, since torch_xla's own einsum ignores the switch."""
    product: Tensor = torch.ops.aten.einsum.default.decompose(
        equation, tree_flatten(operands)[0], **options
    )
    return product


def _exact(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The product, unless XLA would not round it."""
    leaves, tree = tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    types = {(tensor.device.type, tensor.dtype) for tensor in tensors}
    if types != {("xla", torch.float32)} or torch.is_grad_enabled():
        return None
    # `record` goes round the dispatcher, through which a sharded tensor would gather itself.
    tensors = [t if type(t) in (Tensor, nn.Parameter) else torch.stack([t])[0] for t in tensors]
    forms = tuple(_Operand(leaf.shape) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    with _switch, torch._C.DisableTorchFunction():  # noqa: SLF001 (it is no part of the step)
        record = _lowered(_CallKey(function, forms, str(tree), tree), tensors[0].device)
    return None if record is None else record(tensors)


@functools.lru_cache(maxsize=4096)
def _lowered(call: _CallKey, device: torch.device) -> Callable[[list[Tensor]], Tensor] | None:
    """A function of the call's tensors, or None if torch_xla takes them to the CPU."""
    # Real zeros, since torch_xla's placeholders would crash the process in a CPU fallback.
    zeros = functools.partial(torch.zeros, dtype=torch.float32, device="cpu")
    leaves = [zeros(x.shape).to(device) if isinstance(x, _Operand) else x for x in call.leaves]
    args, kwargs = tree_unflatten(leaves, call.tree)
    try:
        result = call.function(*args, **kwargs)
    except RuntimeError:  # the real call raises it too, unless the zeros were the cause
        return None
    context = _XLAC.lowering.LoweringContext("exact_product")
    previous = _XLAC._xla_get_mat_mul_precision()  # noqa: SLF001
    set_precision("highest")
    try:
        context.build([result])
    finally:
        set_precision(previous)

    numbers = [context.tensor_parameter_id(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    if -1 in numbers:
        return None
    inputs = context.device_parameter_id_tensor_mapping()
    constants = {number: tensor for number, tensor in inputs.items() if number not in numbers}
    computation = xb.computation_from_module_proto("exact_product", context.hlo())
    run = _XLAC._xla_user_computation  # noqa: SLF001

    def record(tensors: list[Tensor]) -> Tensor:
        given = constants | dict(zip(numbers, tensors, strict=True))
        product: Tensor = run("xla::exact", [given[n] for n in sorted(given)], computation)[0]
        return product

    return record
