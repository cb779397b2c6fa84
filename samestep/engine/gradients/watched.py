"""Tensor subclasses that a gradient is switched to for a while, so that any use is observed.

The tensor stays the same object, so a reference that was taken earlier is observed too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from torch import Tensor

from samestep.utils import torch_internals
from samestep.utils.trees import tensors_in

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
# These neither read nor change a value. Every other function is a use.
_METADATA = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "stride", "is_contiguous", "__len__"),
    *("dtype", "element_size", "nbytes", "is_floating_point", "is_complex", "layout", "is_sparse"),
    *("device", "is_cpu", "is_cuda", "is_meta", "is_inference", "_version", "__hash__"),
    *("grad_fn", "is_leaf", "requires_grad", "requires_grad_", "detach_"),
    *("empty_like", "zeros_like", "ones_like", "_has_compatible_shallow_copy_type"),
}
_CASTS = {"to", "type", "cpu", "cuda", "float", "double", "half", "bfloat16"}


class Guarded(Tensor):
    """Tells `on_use` before a function uses it."""

    unguarded: ClassVar[type[Tensor]]

    @staticmethod
    def on_use(name: str, used: list[Tensor], args: Any) -> AbstractContextManager[object]:
        """Wraps a call of the function `name`, which is given the guarded tensors `used`."""
        raise NotImplementedError

    @classmethod
    @torch_internals.hidden_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name == "__set__" and args[0] is args[1]:
            return None
        if name in _CASTS:  # as by a `model.to(device)` that has nothing to do, on one rank
            with torch_internals.without_subclasses():
                if func(*args, **(kwargs or {})) is args[0]:
                    return args[0]
        with contextlib.ExitStack() as stack:
            for owner in () if name in _METADATA or torch_internals.is_being_compiled() else types:
                if issubclass(owner, Guarded):
                    used = [t for t in tensors_in((args, kwargs)) if type(t) is owner]
                    stack.enter_context(owner.on_use(name, used, args))
            if any(isinstance(tensor, Guarded) for tensor in tensors_in((args, kwargs))):
                stack.enter_context(torch_internals.without_subclasses())
            return func(*args, **(kwargs or {}))


class UntouchedMean(Guarded):
    """A mean that nothing has used. An edit through `.data` would leave no other trace."""

    @staticmethod
    def on_use(name: str, used: list[Tensor], args: Any) -> AbstractContextManager[object]:
        if name != UNSCALE:  # which does the same on every rank
            release(used)
        return contextlib.nullcontext()


def guard(grads: Iterable[Tensor | None], cls: type[Guarded]) -> None:
    """Make `grads` instances of `cls`, as well as of any subclass that they have."""
    variants = {variant.unguarded: variant for variant in cls.__subclasses__()}
    for grad in grads:
        if grad is not None:
            plain: Any = grad.unguarded if isinstance(grad, Guarded) else type(grad)
            if plain not in variants:
                variants[plain] = type(cls.__name__, (cls, plain), {"unguarded": plain})
            grad.__class__ = variants[plain]


def release(grads: Iterable[Tensor | None]) -> None:
    """Undo `guard`."""
    for grad in grads:
        if isinstance(grad, Guarded):
            grad.__class__ = grad.unguarded  # type: ignore[assignment]
