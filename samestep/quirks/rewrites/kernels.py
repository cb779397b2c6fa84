"""Registers rewrites with torch's dispatcher, in front of the kernels that a device has."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from samestep.quirks.rewrites.overloads import Rewrite
from samestep.utils.ops import op_info

_library = torch.library.Library("aten", "IMPL")  # a kernel lasts only as long as its library
_registered: set[tuple[Any, str]] = set()
_registering = threading.Lock()  # XLA's replicas may be threads, which all start at once
_TAKE_NUMBERS = ("div", "floor_divide")  # in place of tensors

#: The names of the rewrites that have taken a call in this process.
used: set[str] = set()


class _Running(threading.local):
    def __init__(self) -> None:
        self.rewrites: set[int] = set()


_running = _Running()


def register(
    rewrites: Iterable[Rewrite], key: str, applies: Callable[[Any], bool] = lambda args: True
) -> None:
    """Give a dispatch key, such as "AutogradXLA", these kernels for the rest of the process."""
    above = (rewrite for rewrite in rewrites if not rewrite.is_below_autograd)
    _register(above, key, lambda chain: _kernel(chain, key, applies), with_keyset=True)


def register_on_device(rewrites: Iterable[Rewrite], key: str) -> None:
    """Give a device's own key, such as "XLA", those that autograd never sees."""
    below = (rewrite for rewrite in rewrites if rewrite.is_below_autograd)
    _register(below, key, lambda chain: functools.partial(_noted, chain[0]), with_keyset=False)


def _register(
    rewrites: Iterable[Rewrite],
    key: str,
    kernel_of: Callable[[list[Rewrite]], Any],
    *,
    with_keyset: bool,
) -> None:
    chains: dict[Any, list[Rewrite]] = {}
    for rewrite in rewrites:
        chains.setdefault(rewrite.op, []).append(rewrite)
    with _registering, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of replacing the vendor's kernel, which we still call
        for op, chain in chains.items():
            if (op, key) not in _registered:
                _library.impl(op, kernel_of(chain), key, with_keyset=with_keyset)
                _registered.add((op, key))


def _noted(rewrite: Rewrite, /, *args: Any, **kwargs: Any) -> Any:
    used.add(rewrite.name)
    return rewrite.function(*args, **kwargs)


def _kernel(chain: list[Rewrite], key: str, applies: Callable[[Any], bool]) -> Callable[..., Any]:
    """The first of one operator's rewrites that takes a call has it."""
    original = _original(chain[0].op, key)

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        running = _running.rewrites
        for rewrite in chain if applies(args) else ():
            if id(rewrite) not in running:  # a rewrite may call the operator that it mends
                running.add(id(rewrite))
                try:
                    result = rewrite.function(*args, **kwargs)
                finally:
                    running.remove(id(rewrite))
                if result is not NotImplemented:
                    used.add(rewrite.name)
                    return result
        return original(keys, *args, **kwargs)

    return kernel


def _original(op: Any, key: str) -> Callable[..., Any]:
    """What `key` runs for `op` now."""
    if hasattr(torch.library, "get_kernel"):  # from torch 2.9
        boxed: Callable[..., Any] = torch.library.get_kernel(op, key).call_boxed
        takes_numbers = op_info(op).name in _TAKE_NUMBERS and "Scalar" not in op.__name__
        return _taking_numbers(boxed) if takes_numbers else boxed
    keys = torch._C.DispatchKey  # noqa: SLF001
    has, device = op.has_kernel_for_dispatch_key, getattr(keys, key.removeprefix("Autograd"))
    alias = keys.CompositeImplicitAutograd
    alias = alias if has(alias) and not (has(device) and has(keys.Autograd)) else keys.Autograd
    return lambda _, /, *args, **kwargs: op._op_dk(alias, *args, **kwargs)  # noqa: SLF001


def _taking_numbers(boxed: Callable[..., Any]) -> Callable[..., Any]:
    """The dispatcher gives Python a number for such an operand, and will not take one back."""

    def call(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        dtype = torch.result_type(*args)
        operands = (a if torch.is_tensor(a) else torch.scalar_tensor(a, dtype=dtype) for a in args)
        return boxed(keys, *operands, **kwargs)

    return call
