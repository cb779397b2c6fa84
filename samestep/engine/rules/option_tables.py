"""A ported scheduler's values, as a table with a row for each update that the device looks up."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samestep._errors import SetupError
from samestep.engine.rules.hyperparameters import HostOptions
from samestep.engine.rules.schedules import ParamGroup

Split = Callable[[ParamGroup], HostOptions]


class OptionTable:
    """The scheduled options of each group in each update. Past the end, the last row holds.

    Once its scheduler has been stepped, every update must agree with the scheduler's position.

    Args:
        rows: for each group, the options that change, each with its value in every update.
        first_update: the count of updates at which the first row applies.

    Attributes:
        values: the numbers that a step gets, derived from those in the host's precision.
        scheduler_at: the scheduler's row and the options that it has set, once it is stepped.
        steps: how many steps the optimizer has taken since it was loaded, skipped ones too.
    """

    scheduler_at: tuple[int, list[ParamGroup]] | None = None
    steps = 0
    _next = 0  # the next update's row, which may be past the end
    _start = 0  # `_next - steps` when the scheduler was first stepped

    def __init__(self, rows: list[dict[str, list[Any]]], length: int, first_update: int) -> None:
        self.rows, self.length, self.first_update = rows, length, first_update
        self.values = torch.zeros(length, 0)
        self._derived_from: object = None
        self._forms: list[tuple[Any, dict[int, int]]] = []  # each group's layout, and its columns
        self._shown = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"scheduler_at": None, "steps": 0}  # a copy may have no scheduler

    def is_stale(self, groups: Sequence[ParamGroup], split: Split) -> bool:
        """Whether other options have changed since `values` were derived."""
        return self._basis(groups, split) != self._derived_from

    def _basis(self, groups: Sequence[ParamGroup], split: Split) -> object:
        first = (split(g | _row(rows, 0)) for g, rows in zip(groups, self.rows, strict=False))
        return [(options.layout, options.plain_values) for options in first]

    def derive(self, groups: Sequence[ParamGroup], split: Split) -> None:
        """Work out `values`, with the other options as they are now."""
        columns: list[tuple[float, ...]] = []
        forms = []
        for group, rows in zip(groups, self.rows, strict=False):
            table = [split(group | _row(rows, row)) for row in range(self.length if rows else 1)]
            if len({(row.layout.static, row.layout.numbers) for row in table}) > 1:
                raise ValueError(f"One of {sorted(rows)} shapes the step, so it cannot change.")
            zeros = frozenset.intersection(*(row.layout.zeros for row in table))
            series = enumerate(zip(*(row.plain_values for row in table), strict=True))
            changing = {position: column for position, column in series if len(set(column)) > 1}
            column_of = {position: len(columns) + n for n, position in enumerate(changing)}
            forms.append((replace(table[0].layout, zeros=zeros), column_of))
            columns += changing.values()
        columns = columns or [(0.0,) * self.length]
        self.values = torch.tensor(columns, dtype=torch.float64, device="cpu").T.contiguous()
        self._derived_from, self._forms = self._basis(groups, split), forms

    def columns_of(self, group: int) -> Container[int]:
        """The positions, among a group's numbers, of those that change."""
        return self._forms[group][1] if group < len(self._forms) else ()

    def applied(
        self, options: list[HostOptions], table: Tensor, updates: Tensor | None
    ) -> list[HostOptions]:
        """`options` with this update's row of `table`, or placeholders if `updates` is None."""
        row: Any = None
        if updates is not None:
            index = (updates - self.first_update).clamp(min=0, max=self.length - 1)
            row = table.index_select(0, index.to(torch.int64).reshape(1)).reshape(-1)
        for group, (layout, columns) in enumerate(self._forms[: len(options)]):
            values = list(options[group].values)
            for position, column in columns.items():
                values[position] = table if row is None else row[column]
            options[group] = HostOptions(layout, tuple(values))
        return options

    def row(self, index: int) -> list[ParamGroup]:
        """Each group's scheduled options in one update."""
        return [_row(rows, min(max(index, 0), self.length - 1)) for rows in self.rows]

    def show(self, groups: Sequence[ParamGroup], updates: int) -> None:
        """Write the next update's options where loggers look for them."""
        self._next = updates - self.first_update
        self._shown = min(max(self._next, 0), self.length - 1)
        for group, options in zip(groups, self.row(self._shown), strict=False):
            group.update(options)

    def restart(self) -> None:
        """A load has moved the count of updates, and the scheduler is yet to catch up."""
        self.scheduler_at, self.steps = None, 0

    def meet_scheduler(self) -> int:
        """The scheduler's row at its first step. Raises if earlier updates used other options."""
        self._start = max(self._next - self.steps, 0)
        rows = range(self._start, min(self._next, self.length))
        if any(self.row(index) != self.row(self._start) for index in rows):
            raise self._out_of_step(self._start)
        return self._start

    def require_untouched(self, groups: Sequence[ParamGroup]) -> None:
        """Raise a `SetupError` unless the next update's options are the scheduler's."""
        shown = self.row(self._shown)
        for index, (group, options) in enumerate(zip(groups, shown, strict=False)):
            if name := next((name for name in options if group.get(name) != options[name]), None):
                raise SetupError(
                    f"Group {index} follows a ported scheduler, but something has set its "
                    f"{name} too. Step only the scheduler that `port_scheduler` returned."
                )
        position, wanted = self.scheduler_at or (0, shown)
        ahead_by_skips = self._next < position <= self._start + self.steps
        if wanted == shown or (ahead_by_skips and position >= self.length):
            return
        if position >= self.length:
            raise SetupError(
                f"The scheduler has been stepped past the {self.length} updates that it was "
                "ported for. Give `port_scheduler` the length of the whole run as `steps`."
            )
        if wanted != self.row(position):
            raise SetupError(
                f"The scheduler has set {wanted}, where it set {self.row(position)} as it was "
                "ported, so it reads something that has changed. Make it a function of the step "
                "alone, or use it without `port_scheduler`."
            )
        if not ahead_by_skips:
            raise self._out_of_step(position)

    def _out_of_step(self, position: int) -> SetupError:
        return SetupError(
            f"A ported scheduler moves once in each update, but after {self._next} updates this "
            f"one has been stepped {position} times. Step it once after each update, and give "
            "its lengths in updates, not in epochs. Or use it without `port_scheduler`."
        )


def _row(rows: dict[str, list[Any]], row: int) -> ParamGroup:
    return {name: values[row] for name, values in rows.items()}
