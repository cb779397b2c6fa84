"""Follows `.grad` through a replayed loop, and sums it over batches where that is declared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from samestep.backends.replay.calls import TorchCall
from samestep.backends.replay.interface import BodyInterface
from samestep.quirks import wafer_loops
from samestep.quirks.mends import suspended
from samestep.utils.callers import NOWHERE, calling_site
from samestep.utils.modes import unseen


def params_of(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


class Window:
    """One optimizer's sums of gradients. Every step updates, and keeps the result only when due.

    Attributes:
        passes: the backward passes in the sums, as the host counts them.
    """

    def __init__(self, replay: BodyInterface, optimizer: Any) -> None:
        self.length: int = optimizer.step_config.accumulation_steps
        self.passes = 0
        self._count = replay.carry(torch.zeros((), dtype=torch.int32, device="cpu"))
        self._sums = {
            param: replay.carry(torch.zeros(param.shape, dtype=param.dtype, device="cpu"))
            for param in params_of(optimizer)
            if param.grad is not None
        }

    def covers(self, optimizer: Any) -> bool:
        with_gradient = {param for param in params_of(optimizer) if param.grad is not None}
        return with_gradient == self._sums.keys()

    def add(self, optimizer: Any, passes: int) -> None:
        with torch.no_grad(), suspended():
            count = self._count + passes
            due = count >= self.length
            self._count.copy_(torch.where(due, torch.zeros_like(count), count))
            for param, total in self._sums.items():
                param.grad = grad = total + cast(Tensor, param.grad)
                total.copy_(torch.where(due, torch.zeros_like(grad), grad))
        optimizer.masked_update(due)


#: A window may begin in one loop and end in the next.
_windows: WeakKeyDictionary[Any, Window] = WeakKeyDictionary()


def is_in_a_window(optimizer: Any) -> bool:
    """Whether gradients of an earlier loop are waiting for an update."""
    with unseen():
        has_gradient = any(param.grad is not None for param in params_of(optimizer))
    return has_gradient and optimizer in _windows and _windows[optimizer].passes > 0


class GradientWatch:
    """One loop's gradients.

    Attributes:
        trains: a model in training mode has been called in this iteration, or `backward()`.
        leaves: the tensors from before the iteration to which it may give a gradient.
    """

    def __init__(self, replay: BodyInterface, optimizers: Collection[Any]) -> None:
        self._replay, self._optimizers = replay, optimizers
        self._windows: dict[Any, Window] = {}
        self._gradients = WeakIdKeyDictionary()  # each to its leaf
        self._is_first = True
        self.leaves: dict[int, Tensor] = {}

    def begin(self) -> None:
        self.trains, self._site = False, NOWHERE
        self._owned = {id(param): param for each in self._optimizers for param in params_of(each)}
        with unseen():
            self._stale = {id(leaf) for leaf in self.candidates if leaf.grad is not None}
        self.leaves = {}
        self._updated: set[int] = set()
        self._passes: Counter[Any] = Counter()
        self._due: dict[Any, bool] = {}  # of the windows that this iteration has added to
        self._stepped_at: dict[Any, int] = {}

    @property
    def candidates(self) -> list[Tensor]:
        """All that may get a gradient. Reentrant checkpointing uses its weights unseen."""
        return list((self._owned | self.leaves).values())

    @property
    def are_pending(self) -> bool:
        """Whether the iteration has begun to train a weight that it has yet to update."""
        return self.trains and bool(self.leaves.keys() & self._owned.keys() - self._updated)

    def is_gradient(self, tensor: Tensor) -> bool:
        return tensor in self._gradients

    def access(self, call: TorchCall) -> Any:
        """Get a leaf's `.grad`, or clear it."""
        leaf, gradient = call.args[0], call.run()
        if call.name == ".grad=":
            self._stale.discard(id(leaf))
        elif gradient is not None:
            self._gradients[gradient] = id(leaf)
            self._replay.tape.label_gradient(gradient, leaf)
        return gradient

    def before_call(self, call: TorchCall, on_device: list[Tensor], older: list[Tensor]) -> None:
        if torch.is_grad_enabled() and call.name != "detach":
            self.leaves |= {id(t): t for t in older if t.requires_grad and t.is_leaf}
        if call.name == ".grad=":
            self._stale.discard(id(call.args[0]))
        elif any(self._gradients.get(tensor) in self._stale for tensor in on_device):
            self._replay.go_astray(wafer_loops.stale_gradient(calling_site()))
        if call.is_backward:
            self.trains, self._site = True, calling_site()
            for optimizer in self._accumulating():
                if not self._passes[optimizer]:
                    self._set_aside(optimizer)

    def after_backward(self) -> None:
        for optimizer in self._accumulating():
            self._passes[optimizer] += any(p.grad is not None for p in params_of(optimizer))

    def before_update(self, optimizer: Any) -> None:
        params = set(map(id, params_of(optimizer)))
        if params & self._stale:
            self._replay.go_astray(wafer_loops.stale_gradient(calling_site()))
        if hasattr(optimizer, "masked_update"):  # a preconditioner updates no weight
            self._updated |= params

    def end(self) -> None:
        """After an iteration that ran to its end."""
        is_first, self._is_first = self._is_first, False
        for optimizer, due in self._due.items():
            position = self._stepped_at.get(optimizer)
            if due != (position is not None):
                self._refuse(optimizer, f"the loop {'does not' if due else 'steps sooner'}")
            elif position is not None and position < self._replay.tape.stateful:
                self._refuse(optimizer, "the body uses the weights after its `step()`")
            elif not self._replay.computes:  # the iterations that would end the window never run
                del _windows[optimizer]
                optimizer.zero_grad()
        if is_first and self._site != NOWHERE and not self._updated:
            with unseen():
                left = [self._owned[key].grad for key in self._owned.keys() & self.leaves.keys()]
            if any(gradient is not None for gradient in left):
                self._replay.go_astray(wafer_loops.never_stepped(self._site))

    # Accumulation over batches

    def closes_window(self, optimizer: Any) -> bool:
        """Whether this call of `step()` stands for an update that every step makes, masked."""
        if optimizer not in self._windows or optimizer in self._stepped_at:
            return False
        self._stepped_at[optimizer] = self._replay.tape.position
        self._replay.follow_rates(optimizer)
        with self._replay.paused():
            self._add_to_window(optimizer)
        return True

    def finish_windows(self) -> None:
        """The step is about to end."""
        for optimizer in self._accumulating():
            is_stepped = not self._updated.isdisjoint(map(id, params_of(optimizer)))
            if self._replay.tape.is_recording and self._passes[optimizer] and not is_stepped:
                if optimizer not in self._windows:
                    _windows[optimizer] = self._windows[optimizer] = Window(self._replay, optimizer)
                self._replay.follow_rates(optimizer)
            if optimizer in self._windows:
                self._add_to_window(optimizer)

    def _accumulating(self) -> list[Any]:
        optimizers = self._optimizers if self._replay.emulates else ()
        able = (optimizer for optimizer in optimizers if hasattr(optimizer, "masked_update"))
        return [optimizer for optimizer in able if optimizer.step_config.accumulation_steps > 1]

    def _set_aside(self, optimizer: Any) -> None:
        """Clear the gradients that the window's sums hold already."""
        params = params_of(optimizer)
        is_kept = not self._stale.isdisjoint(map(id, params))
        if self._replay.tape.is_recording:
            if is_kept and is_in_a_window(optimizer):
                self._windows[optimizer] = _windows[optimizer]
            else:
                _windows.pop(optimizer, None)
        if optimizer in self._windows:
            if is_kept != (self._windows[optimizer].passes > 0):
                self._refuse(optimizer, "the gradients are cleared at another")
            for param in params:
                param.grad = None
            self._stale -= set(map(id, params))

    def _add_to_window(self, optimizer: Any) -> None:
        window, passes = self._windows[optimizer], self._passes[optimizer]
        if optimizer in self._due or not passes:
            return
        if not window.covers(optimizer):
            self._refuse(optimizer, "other parameters have gradients than when the window began")
            return
        self._replay.run_update(optimizer, lambda: window.add(optimizer, passes))
        self._due[optimizer] = due = window.passes + passes >= window.length
        window.passes = 0 if due else window.passes + passes
        self._updated |= set(map(id, params_of(optimizer)))

    def _refuse(self, optimizer: Any, what: str) -> None:
        declared = optimizer.step_config.accumulation_steps
        self._replay.go_astray(wafer_loops.other_window(self._site, declared, what))
