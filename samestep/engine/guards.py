"""Classes that a gradient takes on for a while, so that any use of it is observed.

The tensor stays the same object, so a reference that was taken earlier is observed too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from samestep.engine import torch_internals
from samestep.state.trees import tensors_in

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
# These neither show nor change a value. Every other function is a use.
_BLIND = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "stride", "is_contiguous", "__len__"),
    *("dtype", "element_size", "nbytes", "is_floating_point", "is_complex", "layout", "is_sparse"),
    *("device", "is_cpu", "is_cuda", "is_meta", "is_inference", "_version", "__hash__"),
    *("grad_fn", "is_leaf", "requires_grad", "requires_grad_", "detach_"),
    *("empty_like", "zeros_like", "ones_like"),
}


class Guarded(Tensor):
    """Tells `on_use` before a function uses it."""

    @staticmethod
    def on_use(name: str, used: list[Tensor], args: Any) -> AbstractContextManager[object]:
        """Wraps a call of the function `name`, which is given the guarded tensors `used`."""
        raise NotImplementedError

    @classmethod
    @torch_internals.hidden_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        with contextlib.ExitStack() as stack:
            for kind in () if name in _BLIND or torch_internals.is_being_compiled() else types:
                if issubclass(kind, Guarded):
                    used = [tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is kind]
                    stack.enter_context(kind.on_use(name, used, args))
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


def guard(grads: Iterable[Tensor | None], kind: type[Tensor]) -> None:
    """Make the plain or guarded tensors among `grads` of this `kind`."""
    for grad in grads:
        if (now := type(grad)) is not kind and (now is Tensor or Guarded in now.__bases__):
            grad.__class__ = kind


def release(grads: Iterable[Tensor | None]) -> None:
    """Make them plain tensors again."""
    guard(grads, Tensor)
