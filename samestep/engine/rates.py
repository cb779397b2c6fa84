"""Keeps `group["lr"]` an ordinary number, even where a schedule on the device sets the rate."""

from __future__ import annotations

from typing import Any

import torch

from samestep.optimizers.schedules import Schedule


class Rates:
    """The schedules of an optimizer's groups, and the host's copy of their current rates.

    Attributes:
        updates: the host's count of updates. Off the CPU it counts skipped steps too, until
            the next `state_dict()`: knowing better would cost a read in every step.
    """

    def __init__(self) -> None:
        self.updates = 0
        self._schedules: dict[int, Schedule] = {}
        self._shown: dict[int, float] = {}

    def __bool__(self) -> bool:
        return bool(self._schedules)

    def schedule_of(self, index: int, group: dict[str, Any]) -> Schedule | None:
        """The schedule of a group, taken out of its `lr` if that is where it still is."""
        if callable(group.get("lr")):
            schedule = group["lr"]
            group["lr"] = self._shown[index] = rate_at(schedule, self.updates)
            self._schedules[index] = schedule
        elif index in self._schedules and group["lr"] != self._shown[index]:
            raise RuntimeError(
                f"Group {index} follows the schedule given as its `lr`, but something has set "
                'group["lr"] too. Use that schedule or a torch scheduler, not both.'
            )
        return self._schedules.get(index)

    def show(self, groups: list[dict[str, Any]], updates: int) -> None:
        """Write each scheduled group's next rate where loggers look for it."""
        self.updates = updates
        for index, schedule in self._schedules.items():
            groups[index]["lr"] = self._shown[index] = rate_at(schedule, updates)


def rate_at(schedule: Schedule, updates: int) -> float:
    """Evaluate `schedule` on the host."""
    return float(schedule(torch.tensor(updates, dtype=torch.float64, device="cpu")))
