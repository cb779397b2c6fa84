"""Makes the body of a loop over `batches` a step, unless it calls a function marked as one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from samestep._errors import SetupError
from samestep.loop.dropout.mode import portable_dropout
from samestep.loop.interface import Runner
from samestep.loop.loop_state import loop_state
from samestep.utils.modes import ModeLayer


class LoopBody:
    """What a backend does around each iteration of one loop.

    Args:
        mending: surrounds each iteration that is a step.
        finish: follows each of those that runs to its end.

    Attributes:
        is_marked: the loop leaves its steps to functions marked `@backend.step`.
    """

    def __init__(
        self,
        mending: Callable[[], contextlib.AbstractContextManager[object]],
        finish: Callable[[], None] = lambda: None,
    ) -> None:
        self.is_marked = False
        self._mending, self._finish, self._mends = mending, finish, ModeLayer()

    def begin(self, batch: Any) -> Any:
        """Begin an iteration. Returns the batch, as the loop is to get it."""
        if not self.is_marked:
            self._mends.enter(self._mending())
        return batch

    def end(self, *, finished: bool) -> None:
        """End the iteration, which a `break` or an exception has left unless it is `finished`."""
        self._mends.close()
        if finished and not self.is_marked:
            self._finish()

    def resume(self) -> None:
        """What has just begun is the rest of an iteration, after a loop inside it."""

    def mark(self) -> None:
        """A marked step is about to be called."""
        self.is_marked = True
        self._mends.close()

    def scheduled_rates(self, optimizer: Any) -> Tensor | None:
        """Each group's `lr`, if the device follows a torch scheduler through this loop."""
        return None

    def on_option_change(self, error: SetupError) -> None:
        """The host has changed a hyperparameter, which a marked step would not see."""
        if self.is_marked:
            raise error


class Iterations:
    """Keeps one loop's body open from each batch to the next. A loop inside it pauses that."""

    def __init__(self, backend: Runner, length: Callable[[], int | None]) -> None:
        self._backend, self._state, self._length = backend, loop_state(backend), length
        self._body: LoopBody | None = None
        self._dropout, self._has_marked_step = ModeLayer(), False
        self._thread = 0
        self._batch: Any = None
        self._outer: Iterations | None = None
        self.in_for_loop = False

    @property
    def body(self) -> LoopBody:
        if self._body is None:
            self._body = self._backend.loop_body(self._length)
        return self._body

    def begin(self, batch: Any) -> Any:
        if self._state.in_step:  # a loop inside a marked step is part of that
            return batch
        body, self._thread, self._batch = self.body, threading.get_ident(), batch
        self._state.iterations = self
        batch = body.begin(batch)
        if self._state.portable is not None and not self._has_marked_step:
            arguments = self._state.portable, self._backend.world_size, batch
            ends_early = not self._backend.capabilities.retrace
            self._dropout.enter(portable_dropout(*arguments, ends_early=ends_early))
        return batch

    def end(self, *, finished: bool) -> None:
        # Modes belong to a thread, and the garbage collector may call from any.
        if self._state.iterations is self and self._thread == threading.get_ident():
            self._dropout.close()
            try:
                self.body.end(finished=finished)
            finally:
                self._state.iterations = None

    def before_loading(self) -> None:
        """End whichever iteration is open: a loader's work is part of no step."""
        if (other := self._state.iterations) is self:
            self.end(finished=True)
        elif other is not None and not self._state.in_step:
            other.end(finished=False)
            self._outer = self._outer or other

    def leave(self) -> None:
        """The loop is over, for now. The body of one around it goes on."""
        self.end(finished=False)
        outer, self._outer, self._batch = self._outer, None, None
        if outer is not None and outer.in_for_loop and self._state.iterations is None:
            outer.resume()

    def resume(self) -> None:
        if self._batch is not None and self._thread == threading.get_ident():
            self.begin(self._batch)
            self.body.resume()

    def mark(self) -> None:
        """A marked step is about to be called, whose arguments say where the examples are."""
        if self._thread == threading.get_ident():
            self._has_marked_step = True
            self._dropout.close()
            self.body.mark()


def current_body(backend: Runner) -> LoopBody | None:
    """The body of the loop that `backend` is in."""
    iterations: Iterations | None = loop_state(backend).iterations
    return None if iterations is None else iterations.body


def is_in_a_step(backend: Runner) -> bool:
    """Whether a marked step is running, or the body of a loop that has none."""
    body = current_body(backend)
    return loop_state(backend).in_step or (body is not None and not body.is_marked)
