"""Has the device follow a torch scheduler that a loop steps with every batch.

An update reads its rates from a carried tensor. If the first iteration is seen to step the
scheduler, each step refills that from a table of what a copy of the scheduler goes on to set.
Every update then checks that the real scheduler agrees.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from samestep._errors import SetupError
from samestep.backends.replay.interface import BodyInterface
from samestep.quirks import wafer_loops
from samestep.utils.callers import calling_site
from samestep.utils.modes import unseen

_LONGEST = 10**6  # the rows of a table
#: Gives each group's options in a scheduler's next n updates. `samestep.porting` registers it.
run_ahead: list[Callable[[Any, int], list[list[dict[str, Any]]]]] = []


def has_scheduler(optimizer: Any) -> bool:
    return hasattr(getattr(optimizer, "step", None), "_wrapped_by_lr_sched")


@dataclass
class _Rates:
    """One optimizer's rates. `rows` are what the host expects, and its last row holds for ever."""

    current: Tensor
    rows: list[list[float]]
    table: Tensor | None = None
    index: Tensor | None = None


class RateFollower:
    """The scheduled rates of one loop, which has at most `length()` iterations."""

    def __init__(
        self,
        replay: BodyInterface,
        optimizers: Collection[Any],
        length: Callable[[], int | None],
        before_step: Callable[[], None],
    ) -> None:
        self._replay, self._optimizers, self._length = replay, optimizers, length
        self._before_step = before_step
        self._rates: dict[Any, _Rates] = {}
        self._ahead: dict[Any, list[list[float]]] = {}  # where the scheduler came before the update
        self._iteration = self._depth = 0

    def of(self, optimizer: Any) -> Tensor | None:
        return self._rates[optimizer].current if optimizer in self._rates else None

    def before_update(self, optimizer: Any) -> None:
        if not (self._replay.emulates and has_scheduler(optimizer)):
            return
        actual = [float(group["lr"]) for group in optimizer.param_groups]
        if self._replay.tape.is_recording and optimizer not in self._rates:
            rows = self._ahead.get(optimizer, [actual])
            self._rates[optimizer] = _Rates(self._carry(actual), rows)
        rows = self._rates[optimizer].rows if optimizer in self._rates else [actual]
        if actual != rows[min(self._iteration, len(rows) - 1)]:
            self._replay.go_astray(wafer_loops.changed_option(calling_site()))
            del self._rates[optimizer]

    def advance(self) -> None:
        """The step is about to end."""
        for optimizer, rates in self._rates.items():
            if len(rates.rows) > 1:
                if rates.table is None:
                    rates.table = self._carry([*rates.rows[1:], rates.rows[-1]])
                    rates.index = self._carry([0], torch.int32)
                self._replay.run_update(optimizer, functools.partial(_next_row, rates))

    def end_iteration(self) -> None:
        self._iteration += 1

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """See the schedulers step, in the first iteration. An optimizer does not know its own."""
        is_needed = self._replay.emulates and any(map(has_scheduler, self._optimizers))
        with contextlib.ExitStack() as undo:
            for cls in _subclasses(LRScheduler) if is_needed and not self._iteration else ():
                if step := vars(cls).get("step"):
                    undo.callback(setattr, cls, "step", step)
                    cls.step = self._observed(step)  # type: ignore[attr-defined]
            yield

    def _observed(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def observed(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            optimizer = scheduler.optimizer
            self._depth += 1  # a scheduler may step others
            try:
                if self._depth == 1 and has_scheduler(optimizer) and optimizer in self._optimizers:
                    self._follow(scheduler, bool(args or kwargs))
                return step(scheduler, *args, **kwargs)
            finally:
                self._depth -= 1

        return observed

    def _follow(self, scheduler: Any, has_arguments: bool) -> None:
        with unseen():
            optimizer, replay, length = scheduler.optimizer, self._replay, self._length()
        if replay.is_marked:
            raise SetupError(
                f"A torch scheduler sets {type(optimizer).__name__}'s lr on the host, which a "
                "marked step would never see. Pass a function of the step as `lr=` (see "
                "samestep.schedules), use samestep.port_scheduler, or step it between two loops."
            )
        if length == 1:
            return
        if not replay.is_open:
            self._refuse("it is stepped after a read, which has ended the step")
        elif has_arguments or optimizer in self._ahead:
            self._refuse("it is given an argument, or is not the only one that is stepped")
        elif length is None or length > _LONGEST:
            self._refuse("the loop's length is not known")
        else:
            self._before_step()
            skipped = optimizer not in self._rates
            with unseen():
                series = run_ahead[0](scheduler, length + skipped)[skipped:]
            others = [[group | {"lr": None} for group in row] for row in series]
            if others.count(others[0]) < len(others):
                self._refuse("it changes more than `lr`")
            self._ahead[optimizer] = [[group["lr"] for group in row] for row in series]
            if not skipped:
                self._rates[optimizer].rows[1:] = self._ahead[optimizer][1:]

    def _refuse(self, cause: str) -> None:
        self._replay.go_astray(wafer_loops.unfollowed_scheduler(calling_site(), cause))

    def _carry(self, values: list[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        with unseen():
            value = torch.tensor(values, dtype=dtype, device="cpu")
        with self._replay.paused():
            return self._replay.carry(value)


def _next_row(rates: _Rates) -> None:
    assert rates.table is not None and rates.index is not None
    rates.current.copy_(rates.table.index_select(0, rates.index.long()).reshape(-1))
    rates.index.add_(1)


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))
