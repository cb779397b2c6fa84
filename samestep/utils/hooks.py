"""Hooks that must not keep a saved model from opening elsewhere."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class UnsavedHook:
    """A hook that a deep copy of its module keeps, and a pickle does not."""

    hook: Callable[..., None]

    def __call__(self, *args: Any) -> None:
        self.hook(*args)

    def __deepcopy__(self, memo: object) -> UnsavedHook:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Logging at no level takes any arguments, does nothing, and needs no package.
        return functools.partial, (logging.getLogger().log, logging.NOTSET)
