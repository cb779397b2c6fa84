"""Tells a save between steps from one in a signal handler, or beside a thread that trains.

It reads the stack, so that a step pays nothing for it and torch's optimizers are covered too.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterable
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor

from samestep.engine.lifecycle import ManagedOptimizer
from samestep.state.parts import Part
from samestep.state.trees import tensors_in

_HANDLERS_PARAMETER = re.compile(r"^_|frame$|^stack$|^sig(nal|num|no)?$")


def interrupted_by_signal() -> list[FrameType]:
    """In a signal handler, the frames that it has interrupted. Elsewhere none."""
    handlers = [it for it in map(signal.getsignal, signal.valid_signals()) if callable(it)]
    codes = set(map(_code_of, handlers))
    frames = _stack(inspect.currentframe())[1:]
    places = (place for place, frame in enumerate(frames) if _is_handler(frame, codes))
    return frames[next(places, len(frames)) + 1 :]


def abandoned_by_exit() -> list[FrameType]:
    """While Ctrl-C or `sys.exit` is being handled, the frames that it has left. Elsewhere none."""
    error = sys.exc_info()[1]
    if not isinstance(error, KeyboardInterrupt | SystemExit):
        return []
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def is_updating(frames: Iterable[FrameType], optimizers: list[Any], no_grad: bool = False) -> bool:
    """Whether these frames are inside a step of one of `optimizers`, and not in its closure."""
    for frame in frames:
        if frame.f_code.co_name in ("step", "apply_step"):
            names = frame.f_locals
            is_ours = any(names.get("self") is optimizer for optimizer in optimizers)
            if is_ours and (no_grad or names.get("closure") is None):
                return True
    return False


class ChangeWatch:
    """Notices steps that overlap a save, for the price of reading each tensor's version."""

    def __init__(self, optimizers: list[Any]) -> None:
        self._optimizers = optimizers
        self._versions: list[tuple[Tensor, int]] = []
        self._overlapped = self._others_update() or is_updating(abandoned_by_exit(), optimizers)
        # Fused kernels write through other tensors than the slots, but every step counts.
        self._watch(it.state_store.counter for it in optimizers if isinstance(it, ManagedOptimizer))

    def add(self, part: Part) -> Part:
        """Watch a part's tensors from now on."""
        with contextlib.suppress(RecursionError):  # the writer says where the state has a loop
            self._watch(tensors_in(part.state))
        return part

    def saw_a_step(self) -> bool:
        """Whether what was read since may be a mixture of two steps."""
        changed = any(tensor._version != version for tensor, version in self._versions)  # noqa: SLF001
        return changed or self._overlapped or self._others_update()

    def _watch(self, tensors: Iterable[Tensor]) -> None:
        self._versions += [(it, it._version) for it in tensors if not it.is_inference()]  # noqa: SLF001

    def _others_update(self) -> bool:
        threads = sys._current_frames()  # noqa: SLF001
        del threads[threading.get_ident()]
        return any(is_updating(_stack(frame), self._optimizers) for frame in threads.values())


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [] if frame is None else [it for it, _ in traceback.walk_stack(frame)]


def _code_of(handler: Any) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler if inspect.isroutine(handler) else handler.__call__, "__code__", None)


def _is_handler(frame: FrameType, installed: set[object]) -> bool:
    """Python calls a handler with the signal's number, and the frame that it interrupts."""
    names, more, _ = inspect.getargs(frame.f_code)
    # Reading a frame's variables keeps their values alive, which a training loop's must not be.
    # A handler that has already uninstalled itself is known by its parameters.
    if not (frame.f_code in installed or more or any(map(_HANDLERS_PARAMETER.search, names))):
        return False
    values = frame.f_locals
    if frame.f_code in installed and not values.keys() >= set(names):
        return True  # it has deleted the arguments that it does not use
    arguments = [values.get(name) for name in names]
    if more and isinstance(values.get(more), tuple):
        arguments += values[more]
    return frame.f_back is not None and any(
        isinstance(number, int) and caller is frame.f_back
        for number, caller in itertools.pairwise(arguments)
    )
