"""Keeps a preconditioner and an optimizer with its own exchange off the same parameters."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(eq=False)
class Owner:
    """An optimizer's part in a step. Its claims last as long as the optimizer holds this."""

    name: str
    role: Literal["preconditioner", "dense", "own exchange"]
    params: Container[Tensor]

    def claim(self, params: Sequence[Tensor]) -> None:
        """Record that it works on `params`, or raise a `ValueError` if that cannot be."""
        if self._conflict(params):
            gc.collect()  # the other may be out of use already
            if names := self._conflict(params):
                raise ValueError(
                    f"{names[0]} needs dense gradients averaged over all ranks, which {names[1]} "
                    "never forms. Use it in front of a dense optimizer, such as SGD."
                )
        for param in params:
            _newest[id(param), self.role == "preconditioner"] = self

    def _conflict(self, params: Sequence[Tensor]) -> tuple[str, str] | None:
        in_front = self.role == "preconditioner"
        for param in params:
            other = _newest.get((id(param), not in_front))
            if other is not None and param in other.params:
                front, back = (self, other) if in_front else (other, self)
                if back.role == "own exchange":
                    return front.name, back.name
        return None


# Each parameter's newest preconditioner (True) and optimizer. It is keyed by id, because torch
# will not swap a tensor that has a weak reference.
_newest: weakref.WeakValueDictionary[tuple[int, bool], Owner] = weakref.WeakValueDictionary()
