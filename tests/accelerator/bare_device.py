"""Somebody else's simulated device, with as little as torch accepts.

It has no pinned memory, `tolist`, generator, casting rules or collectives, and its parameters are
tensor subclasses. It shares no code with ours.
"""

import functools

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

KIND = "bare"
aten = torch.ops.aten
MAY_MIX = (aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
#: A test adds the operations and the dtypes that the device is to refuse.
lacking = set()


class Bare(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, hidden):
        if hidden.dtype in lacking:
            raise TypeError(f"{KIND} has no {hidden.dtype}")
        layout = hidden.shape, hidden.stride(), hidden.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=hidden.dtype, device=f"{KIND}:0"
        )
        self.hidden = hidden
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket in lacking:
            raise NotImplementedError(f"{KIND} has no {func}")
        for leaf in () if func.overloadpacket in MAY_MIX else tree_leaves((args, kwargs)):
            if isinstance(leaf, torch.Tensor) and not isinstance(leaf, Bare) and leaf.ndim:
                raise RuntimeError(f"{func} mixes devices")
        plain, options = tree_map_only(Bare, lambda tensor: tensor.hidden, (args, kwargs))
        target = options.get("device")
        result = func(*plain, **options | ({"device": "cpu"} if target else {}))
        if target and target.type == "cpu":
            return result
        return return_and_correct_aliasing(
            func, args, kwargs, tree_map_only(torch.Tensor, Bare, result)
        )


def make(func, *args, **kwargs):
    return Bare(func(*args, **kwargs | {"device": "cpu"}))


def copy_from(source, target, non_blocking=False):
    getattr(target, "hidden", target).copy_(getattr(source, "hidden", source))
    return target


@functools.cache
def install():
    _setup_privateuseone_for_python_backend(KIND)
    kernels = torch.library.Library("aten", "IMPL")
    empties = aten.empty.memory_format, aten.empty_strided.default
    for func in (*empties, aten.arange.default, aten.arange.start_step):
        kernels.impl(func, functools.partial(make, func), "PrivateUse1")
    kernels.impl("_copy_from", copy_from, "PrivateUse1")
    getattr(torch, KIND).get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    torch.accelerator.synchronize = lambda device=None: None
    return kernels  # which the cache keeps alive
