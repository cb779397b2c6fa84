"""Tracks unfinished steps and loads, and swapped-in averages, for saves, loads and new masks."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from samestep._errors import SetupError

#: For each `ema.applied()` block, the outermost first: the weights' own values, by their ids.
set_aside: dict[object, dict[int, Tensor]] = {}

_changing: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_averages: set[weakref.WeakMethod[Any]] = set()


def begin(subject: object) -> None:
    """Mark `subject` as half changed until `end`, which an exception may keep from being called."""
    _changing[id(subject)] = subject


def end(subject: object) -> None:
    _changing.pop(id(subject), None)


def unfinished() -> list[Any]:
    """All that is half changed, in any thread."""
    return [reference() for reference in _changing.valuerefs()]


def own_weights() -> dict[int, Tensor]:
    """The trained value of each weight that `ema.applied()` has replaced, by the weight's id."""
    return {key: own for block in reversed([*set_aside.values()]) for key, own in block.items()}


def add_averages(pairs: Callable[[], list[tuple[Tensor, Tensor]]]) -> None:
    """Register a method that returns (weight, average) pairs, for as long as its object lives."""
    _averages.add(weakref.WeakMethod(pairs, _averages.discard))


def copies_of_weights() -> dict[int, list[Tensor]]:
    """By a weight's id, its averages and any value that is set aside."""
    copies = defaultdict(list, {key: [own] for key, own in own_weights().items()})
    for pairs in filter(None, [reference() for reference in [*_averages]]):
        with contextlib.suppress(SetupError):  # that model has changed, so they are of no use
            for weight, average in pairs():
                copies[id(weight)].append(average)
    return copies
