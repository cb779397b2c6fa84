"""Keeps a trial of a rule from using up draws of Python's and numpy's global generators."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np

DRAWS = "draws from Python's or numpy's global generator."


def states() -> list[Any]:
    """Those of the two generators."""
    return [random.getstate(), np.random.get_state(legacy=False)]


def take_back(before: list[Any], again: Callable[[], object]) -> bool:
    """Rewind each generator that the trial has drawn from, and say whether there was one.

    Another thread may have drawn instead, and must not be rewound. `again` repeats the trial
    without computing, so it keeps the GIL too steadily for a thread to get into every repeat.
    """
    now, drawn = states(), {0, 1}
    if not _moved(before, now):
        return False
    for _ in range(5):
        again()
        earlier, now = now, states()
        if not (drawn := drawn & _moved(earlier, now)):
            return False
    for place in drawn:
        (random.setstate, np.random.set_state)[place](before[place])
    return True


def _moved(before: list[Any], after: list[Any]) -> set[int]:
    return {place for place in (0, 1) if pickle.dumps(before[place]) != pickle.dumps(after[place])}
