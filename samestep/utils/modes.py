"""Hides work from torch's modes, and enters and leaves modes that are not the innermost."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode_temporarily,
    handle_torch_function,
)
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T")


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """The block is the host's own work, which no tracer must take for part of the step."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():  # noqa: SLF001
        yield


@contextlib.contextmanager
def above(depth: int) -> Iterator[None]:
    """Take all but the lowest `depth` modes off the stack for the block."""
    with contextlib.ExitStack() as block:
        for _ in _get_current_function_mode_stack()[depth:]:
            block.enter_context(_pop_mode_temporarily())
        yield


@contextlib.contextmanager
def pushed(mode: TorchFunctionMode) -> Iterator[None]:
    """Without the mode's own `__enter__`, which has been called."""
    TorchFunctionMode.__enter__(mode)
    try:
        yield
    finally:
        TorchFunctionMode.__exit__(mode, None, None, None)


@functools.cache
def inlined(function: Any) -> Callable[..., Any]:
    """A copy of a Python function of torch's, in which modes see the inner calls and not it."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def staying_active(mode: TorchFunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """Run a backward pass under `mode`. The modes beneath still see it as one call."""

    @functools.wraps(func)
    def backward(*args: Any, **kwargs: Any) -> Any:
        if _get_current_function_mode_stack():
            return handle_torch_function(backward, (), *args, **kwargs)
        with pushed(mode):
            return inlined(inspect.unwrap(func))(*args, **kwargs)

    return backward(*args, **kwargs)


class ModeLayer:
    """Contexts whose modes lie beneath the program's own, and end at any time."""

    _all: list[Any] = []  # noqa: RUF012

    def __init__(self) -> None:
        self._contexts = contextlib.ExitStack()
        self._modes: list[Any] = []

    def enter(self, context: contextlib.AbstractContextManager[T], *, lowest: bool = False) -> T:
        """Enter `context` above all layers, or with `lowest` beneath them."""
        stack = _get_current_function_mode_stack()
        floor = int(bool(stack) and isinstance(stack[0], DeviceContext))  # torch wants it there
        ours = [depth for depth, mode in enumerate(stack, 1) if mode in self._all]
        depth = floor if lowest else max(ours, default=floor)
        with above(depth):
            result = self._contexts.enter_context(context)
            added = _get_current_function_mode_stack()[depth:]
        self._modes += added
        self._all.extend(added)
        return result

    def close(self) -> None:
        stack, modes, self._modes = _get_current_function_mode_stack(), self._modes, []
        own = [depth for depth, mode in enumerate(stack, 1) if mode in modes]
        for mode in modes:
            self._all.remove(mode)
        with above(max(own, default=len(stack))):
            self._contexts.close()
