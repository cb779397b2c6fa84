"""What is being done to live state, as far as a save, a load or a new mask must know."""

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
    """`subject` is half changed until `end`, which never comes if an exception cuts in."""
    _changing[id(subject)] = subject


def end(subject: object) -> None:
    """`subject` is whole again."""
    _changing.pop(id(subject), None)


def unfinished() -> list[Any]:
    """All that is half changed, in any thread."""
    return [reference() for reference in _changing.valuerefs()]


def own_weights() -> dict[int, Tensor]:
    """By the id of each weight that holds an average for now, its own value."""
    return {key: own for block in reversed([*set_aside.values()]) for key, own in block.items()}


def add_averages(pairs: Callable[[], list[tuple[Tensor, Tensor]]]) -> None:
    """Hear of a method that gives weights and their averages, for as long as its object lives."""
    _averages.add(weakref.WeakMethod(pairs, _averages.discard))


def copies_of_weights() -> dict[int, list[Tensor]]:
    """By a weight's id, its averages and any value that is set aside."""
    copies = defaultdict(list, {key: [own] for key, own in own_weights().items()})
    for pairs in filter(None, [reference() for reference in [*_averages]]):
        with contextlib.suppress(SetupError):  # that model has changed, so they are of no use
            for weight, average in pairs():
                copies[id(weight)].append(average)
    return copies
