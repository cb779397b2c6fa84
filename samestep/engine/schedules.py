"""Keeps `group["lr"]` an ordinary number, even where a schedule on the device sets the rate."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

ParamGroup = dict[str, Any]
#: A function from the number of completed updates to the rate, both as 0-dim tensors.
Schedule = Callable[[Tensor], Tensor]


@dataclass
class Scheduled:
    """A group, its schedule, and the rate that was last written into the group."""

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
            group["lr"] = rate_at(schedule, updates)
            self._entries[id(group)] = Scheduled(group, schedule, group["lr"])

    def of(self, groups: Sequence[ParamGroup], updates: int) -> list[Schedule | None]:
        """Each group's schedule, if it has one."""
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
        """Write each scheduled group's next rate where loggers look for it."""
        for entry in filter(None, self._find(groups)):
            self.take_from(entry.group, updates)
            entry = self._entries[id(entry.group)]
            entry.group["lr"] = entry.shown = rate_at(entry.schedule, updates)

    def _find(self, groups: Sequence[ParamGroup]) -> list[Scheduled | None]:
        # A copy that has taken a group's place still holds the very number that was shown.
        gone = [self._entries[key] for key in self._entries.keys() - map(id, groups)]
        by_rate = {id(entry.shown): entry for entry in gone}
        for group in groups if gone else ():
            if id(group) not in self._entries and (entry := by_rate.get(id(group.get("lr")))):
                self._entries[id(group)] = Scheduled(group, entry.schedule, entry.shown)
                self._entries.pop(id(entry.group), None)
        return [self._entries.get(id(group)) for group in groups]


def rate_at(schedule: Schedule, updates: int) -> float:
    """Evaluate `schedule` on the host."""
    return float(schedule(torch.tensor(updates, dtype=torch.float64, device="cpu")))
