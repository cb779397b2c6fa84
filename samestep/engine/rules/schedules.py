"""Learning-rate schedules and periodic work, which must also hold in a step that is traced once.

`Schedules` keeps `group["lr"]` a plain number while the device evaluates a schedule.
`refuse_scheduler` and `TracedValues` catch changes on the host that a replayed trace would miss.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samestep._errors import SetupError
from samestep.backends.base import Backend, Capabilities
from samestep.engine.rules.hyperparameters import HostOptions
from samestep.state.store import StateStore

ParamGroup = dict[str, Any]
#: A function from the number of completed updates to `lr`, both as 0-dim tensors.
Schedule = Callable[[Tensor], Tensor]


def param_names(group: ParamGroup) -> list[str] | None:
    """The names of a group's parameters, unless one list has been edited without the other."""
    names = group.get("param_names")
    return names if names is not None and len(names) == len(group["params"]) else None


@dataclass
class Scheduled:
    """A group, its schedule, and the `lr` that was last written into the group."""

    group: ParamGroup
    schedule: Schedule
    shown: float


class Schedules:
    """An optimizer's schedules, each of which stays with its group wherever that goes."""

    def __init__(self, entries: Iterable[Scheduled] = ()) -> None:
        self._entries = {id(entry.group): entry for entry in entries}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self._entries.values()),)

    def take_from(self, group: ParamGroup, updates: int) -> None:
        """If the group's `lr` is a schedule, keep that, and leave a number in its place."""
        if callable(schedule := group.get("lr")):
            group["lr"] = lr_at(schedule, updates)
            self._entries[id(group)] = Scheduled(group, schedule, group["lr"])

    def of(self, groups: Sequence[ParamGroup], updates: int) -> list[Schedule | None]:
        for group in groups:
            self.take_from(group, updates)
        entries = self._find(groups)
        for index, entry in enumerate(entries):
            if entry is not None and entry.group["lr"] != entry.shown:
                raise RuntimeError(
                    f"Group {index} follows the schedule given as its `lr`, but something has set "
                    'group["lr"] too. Use that schedule or a torch scheduler, not both.'
                )
        return [entry.schedule if entry else None for entry in entries]

    def show(self, groups: Sequence[ParamGroup], updates: int) -> None:
        """Write each scheduled group's next `lr` where loggers look for it."""
        for entry in filter(None, self._find(groups)):
            self.take_from(entry.group, updates)
            entry = self._entries[id(entry.group)]
            entry.group["lr"] = entry.shown = lr_at(entry.schedule, updates)

    def _find(self, groups: Sequence[ParamGroup]) -> list[Scheduled | None]:
        # A copy that has replaced a group still holds the same float object that was shown.
        gone = [self._entries[key] for key in self._entries.keys() - map(id, groups)]
        by_lr = {id(entry.shown): entry for entry in gone}
        for group in groups if gone else ():
            if id(group) not in self._entries and (entry := by_lr.get(id(group.get("lr")))):
                self._entries[id(group)] = Scheduled(group, entry.schedule, entry.shown)
                self._entries.pop(id(entry.group), None)
        return [self._entries.get(id(group)) for group in groups]


def lr_at(schedule: Schedule, updates: int) -> float:
    """Evaluate `schedule` on the host."""
    return float(schedule(torch.tensor(updates, dtype=torch.float64, device="cpu")))


def refuse_scheduler(optimizer: torch.optim.Optimizer, backend: Backend) -> None:
    """Raise a `SetupError` if a torch scheduler is attached where it would have no effect."""
    if not backend.capabilities.retrace and hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        raise _not_retraced(f"A torch scheduler sets {type(optimizer).__name__}'s lr on the host")


class TracedValues:
    """An optimizer's host-side hyperparameters, as the trace being replayed has them."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._trace: object = None
        self._values: object = None

    def change(self, backend: Backend, options: Sequence[HostOptions]) -> SetupError | None:
        """The error to raise if `options` changed since the last step of the same trace."""
        trace, values = backend.trace_id(), [(o.layout, o.plain_values) for o in options]
        changed = trace is not None and trace is self._trace and values != self._values
        self._trace, self._values = trace, values
        cause = f"In {self._owner}, a hyperparameter changed on the host"
        return _not_retraced(cause) if changed else None


def _not_retraced(cause: str) -> SetupError:
    return SetupError(
        f"{cause}, but this backend traces a step only once and would never see that. Pass a "
        "function of the step as `lr=` (see samestep.schedules), use samestep.port_scheduler, or "
        "make the change between two calls of backend.batches()."
    )


class Every:
    """Work that is due at steps 0, n, 2n and so on.

    Where a step's Python runs every time, the host decides. A step that is traced once has to
    do the work always, and keep its results only where `due` holds.
    """

    def __init__(self, n: int, store: StateStore, capabilities: Capabilities) -> None:
        self._n, self._store, self._on_host = n, store, capabilities.retrace

    @property
    def possible(self) -> bool:
        """Whether this step has to do the work."""
        return not self._on_host or self._store.updates % self._n == 0

    @property
    def due(self) -> Tensor | None:
        """Whether to keep the results, or None if that is certain."""
        return None if self._on_host or self._n == 1 else self._store.counter % self._n == 0
