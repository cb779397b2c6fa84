"""Draws each backend's share of the allowed distance by step, on a log scale, for a terminal."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from rich.text import Text

_MARKS = [("●", "cyan"), ("▲", "magenta"), ("■", "yellow"), ("◆", "green"), ("✚", "blue")]
_OVERLAP = ("✱", "bold")
_WIDTH = 60
_SMALLEST, _LARGEST = -3, 6  # powers of ten; anything beyond them is drawn at the edge


def plot(gaps: Mapping[str, Sequence[float]]) -> Text:
    """A row for each power of ten, and one for no gap at all."""
    steps = max(map(len, gaps.values()))
    stride = math.ceil(steps / _WIDTH)  # steps to a column, of which the worst is shown
    spacing = max(1, min(3, _WIDTH // steps))
    width = (math.ceil(steps / stride) - 1) * spacing + 1
    marks = {name: _MARKS[index % len(_MARKS)] for index, name in enumerate(gaps)}
    cells: dict[tuple[int | None, int], tuple[str, str]] = {}
    for name, series in gaps.items():
        for column, first in enumerate(range(0, len(series), stride)):
            cell = _power(max(series[first : first + stride])), column * spacing
            cells[cell] = _OVERLAP if cell in cells else marks[name]

    limit = 0
    rows = {row for row, _ in cells} | {limit}
    powers = [row for row in rows if row is not None] or [_SMALLEST]
    text = Text()
    for row in [*range(max(powers), min(powers) - 1, -1), *[None] * (None in rows)]:
        text.append(f"{_label(row):>6} ┤ ", "dim")
        for column in range(width):
            text.append(*cells.get((row, column), ("╌" if row == limit else " ", "dim")))
        text.append(" allowed\n" if row == limit else "\n", "dim")
    last = f"{steps:>{max(width - 1, 4)}}" if steps > 1 else ""
    text.append(f"{'':>6} └{'─' * (width + 1)}\n{'step':>6}   1{last}\n", "dim")
    legend = marks | ({"several": _OVERLAP} if _OVERLAP in cells.values() else {})
    text.append(" " * 7)
    for name, mark in legend.items():
        text.append("  ").append(*mark).append(f" {name}")
    return text


def _power(gap: float) -> int | None:
    """The power of ten at or above `gap`, so that rows above that of 1 exceed it."""
    if gap == 0:
        return None
    return max(_SMALLEST, math.ceil(math.log10(min(gap, 10.0**_LARGEST))))


def _label(row: int | None) -> str:
    return "0" if row is None else "more" if row == _LARGEST else f"≤1e{row}"
