"""Mends of the Python around operations: branches, checkpointing and autocast."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Generator
from typing import Any

import torch

_LAZY = "lazy"  # the type of Cerebras's device


def is_compiling() -> Any:
    """Libraries ask this before a shortcut that looks at values, such as `if mask.all()`."""
    frames = traceback.walk_stack(sys._getframe(1))  # noqa: SLF001
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    asker = next(module for module in modules if not module.startswith(__package__))
    # To torch itself the answer means that its own compiler is at work.
    return NotImplemented if asker.partition(".")[0] in ("torch", "torch_xla") else True


def causal_hint(mask: Any, is_causal: bool | None = None, size: int | None = None) -> Any:
    """torch's transformers read a mask to learn if it is causal. Applying it gives the same."""
    return False if mask is not None and is_causal is None else NotImplemented


def call_directly(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """Checkpointing needs a module such as `torch.cuda`, to repeat the device's random draws."""
    return function(*args)


def save_as_usual(*args: Any, **kwargs: Any) -> Generator[None, None, None]:
    """The other kind of checkpointing runs a generator around the call. This one does nothing."""
    yield


class _WaferAutocast(torch.autocast):
    """A wafer mixes precisions unasked, so only turning that off has an effect."""

    def __enter__(self) -> Any:
        self._block = contextlib.ExitStack()
        if not self._enabled:
            self._block.enter_context(sys.modules["cerebras.pytorch"].amp.disable_casts())
        return self

    def __exit__(self, *error: Any) -> None:
        self._block.close()


def autocast(
    self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> Any:
    """torch has no autocast for the device, not even to disable it, as rotary embeddings do."""
    if device_type != _LAZY:
        return NotImplemented
    self.__class__, self._enabled = _WaferAutocast, enabled
    return None


def is_autocast_enabled(device_type: str) -> Any:
    return True if device_type == _LAZY else NotImplemented
