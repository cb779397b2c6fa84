"""`samestep.port_scheduler`: turns a scheduler that reads no metric into a table of options."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from samestep.backends.replay import rates
from samestep.engine.optimizer import Optimizer
from samestep.engine.rules.option_tables import OptionTable
from samestep.engine.rules.schedules import ParamGroup
from samestep.engine.state_dicts import without_gathering
from samestep.engine.validation import require_integer
from samestep.porting.tracing import objects
from samestep.porting.tracing.refusal import Refusal, reported


def port_scheduler(scheduler: Any, steps: int) -> PortedScheduler:
    """Give a scheduler's optimizer all that the scheduler would set in the next `steps` updates.

    The device looks each option up by its count of updates, so it works on a wafer, and resumes
    with the optimizer. Use what this returns in the scheduler's place: an update that would
    leave the scheduler's curve then raises a `SetupError`.

    Raises:
        PortabilityError: the scheduler reads a metric.
    """
    require_integer("steps", steps, at_least=1)
    optimizer = getattr(scheduler, "optimizer", None)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "port_scheduler takes the scheduler of a samestep optimizer, not of "
            f"{type(optimizer).__name__}. Build the optimizer from `samestep.port(cls)`."
        )
    store, groups = optimizer.state_store, optimizer.param_groups
    if store.table is not None:
        raise ValueError(
            "The optimizer has a ported scheduler already. Join both in a ChainedScheduler."
        )
    with reported(type(scheduler)):
        _require_no_metric(scheduler)
    series = _run_ahead(scheduler, steps)
    rows = [_changing([options[n] for options in series]) for n in range(len(series[0]))]
    with without_gathering():
        optimizer.state_dict()  # which corrects the host's count of updates
    store.table = OptionTable(rows, len(series), store.updates)
    try:
        optimizer.preinitialize()
    except BaseException:
        store.table = None
        raise
    store.table.show(groups, store.updates)
    if hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched"):
        del optimizer.step
    return PortedScheduler(scheduler, store.table)


class PortedScheduler(torch.optim.lr_scheduler.LRScheduler):
    """Has a scheduler's methods, so that a loop need not change."""

    optimizer: Any
    _position = 0  # the row at which the original is
    _first_state: Any = None

    def __init__(self, scheduler: Any, table: OptionTable) -> None:
        self.optimizer = scheduler.optimizer
        self._scheduler, self._table = scheduler, table
        self._first_epoch = getattr(scheduler, "last_epoch", 0)

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        """How often the scheduler would have stepped by now."""
        steps = self.optimizer.state_store.updates - self._table.first_update
        return int(self._first_epoch + steps)

    def step(self, epoch: int | None = None) -> None:
        """Step the original, with which the next update's options must then agree."""
        if epoch is not None:
            raise ValueError("A ported scheduler counts updates. Call `step()` without an epoch.")
        self.optimizer.step_config.backend.after_step(self._advance)  # in a replayed step too

    def _advance(self) -> None:
        table, optimizer = self._table, self.optimizer
        groups = optimizer.param_groups
        position, options = table.scheduler_at or (table.meet_scheduler(), None)
        if self._first_state is None:
            self._first_state = copy.deepcopy(getattr(self._scheduler, "state_dict", dict)())
        if position < self._position:  # an earlier checkpoint has been loaded
            self._scheduler.load_state_dict(copy.deepcopy(self._first_state))
            self._position = 0
        # Many schedulers go on from the options that they set last.
        for group, last in zip(groups, options or table.row(self._position), strict=False):
            group.update(last)
        before = _options(groups)
        try:
            with _marked_as_stepped(optimizer):
                while self._position <= position:
                    self._scheduler.step()
                    self._position += 1
            reached = [
                {k: v for k, v in now.items() if k in rows or (v is not was[k] and v != was[k])}
                for now, was, rows in zip(_options(groups), before, table.rows, strict=False)
            ]
            table.scheduler_at = self._position, reached
        finally:
            for group, was in zip(groups[: len(table.rows)], before, strict=False):
                group.update({k: v for k, v in was.items() if not torch.is_tensor(group[k])})
            table.show(groups, optimizer.state_store.updates)

    def get_last_lr(self) -> list[Any]:
        """Each group's learning rate in the next update."""
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, int]:
        """Where the schedule began. How far it has come is the optimizer's state."""
        return {"epoch_at_first_update": self._first_epoch - self._table.first_update}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load its own state, or the original's after the optimizer's."""
        updates = self.optimizer.state_store.updates
        if not state_dict.keys() & {"epoch_at_first_update", "last_epoch"}:
            keys = list(state_dict)[:6]
            raise ValueError(f"The state dict is not a scheduler's: its keys are {keys}.")
        offset = state_dict.get("epoch_at_first_update", state_dict.get("last_epoch", 0) - updates)
        self._table.first_update = self._first_epoch - offset
        self._table.restart()
        self._table.show(self.optimizer.param_groups, updates)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name.startswith("_") or name == "optimizer"
        object.__setattr__(self if is_ours else self._scheduler, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._scheduler, name)


@contextlib.contextmanager
def _marked_as_stepped(optimizer: Any) -> Iterator[None]:
    """Keeps torch's schedulers from warning that they have not seen the optimizer step."""
    marked: Any = functools.partial(optimizer.step)
    marked._wrapped_by_lr_sched = optimizer._opt_called = True  # noqa: SLF001
    own, optimizer.step = vars(optimizer).get("step"), marked
    try:
        yield
    finally:
        del optimizer.step
        vars(optimizer).update({"step": own} if own else {})


def _options(groups: list[ParamGroup]) -> list[ParamGroup]:
    """Each group's options, as they are now."""
    return [
        {
            name: value.cpu().tolist() if torch.is_tensor(value) else value
            for name, value in group.items()
            if name not in ("params", "param_names")
        }
        for group in groups
    ]


def _changing(series: list[ParamGroup]) -> dict[str, list[Any]]:
    """One group's values in each update, for those of its options that ever change."""
    history = {name: [options[name] for options in series] for name in series[0]}
    return {k: values for k, values in history.items() if values.count(values[0]) < len(values)}


def _require_no_metric(scheduler: Any) -> None:
    parameters = inspect.signature(scheduler.step).parameters.values()
    args = (arg for arg in parameters if arg.kind is arg.POSITIONAL_OR_KEYWORD)
    if any(arg.default is arg.empty or "metric" in arg.name for arg in args):
        reason = "reads a metric, so nothing can know its learning rates beforehand."
        fix = 'Set `group["lr"]` yourself, between two calls of `backend.batches()`.'
        raise Refusal("host-read", reason, fix)


def _run_ahead(scheduler: Any, steps: int) -> list[list[ParamGroup]]:
    """Each group's options in each update, from a copy of the scheduler on an empty optimizer."""
    optimizer = scheduler.optimizer
    groups = [
        {k: copy.copy(v) for k, v in group.items() if k not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]
    empty = torch.optim.Optimizer([{"params": []} for _ in groups], {})
    empty.param_groups, empty.defaults = groups, optimizer.defaults
    twins = dict(zip(map(id, optimizer.param_groups), groups, strict=True))
    ahead = copy.deepcopy(scheduler, {id(optimizer): empty} | twins)

    series = [_options(groups)]
    closures = objects.take(vars(scheduler), {id(optimizer)})  # which the copy shares
    with _marked_as_stepped(empty):
        for _ in range(steps - 1):
            ahead.step()
            series.append(_options(groups))
    objects.put(closures, {}, lambda path, leaf: leaf)
    return series


rates.run_ahead.append(_run_ahead)
