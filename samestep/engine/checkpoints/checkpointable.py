"""What `save` and `load` ask of a live object."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from samestep.backends.base import Backend
from samestep.state.errors import some
from samestep.state.parts import Part
from samestep.state.pieces import copy_of
from samestep.state.trees import map_tensors


@dataclass(frozen=True)
class Loading:
    """Fills one object. Either `apply` cannot fail, or `undo` takes back what it did.

    `finish` cannot fail either, and comes once nothing will be undone.
    """

    apply: Callable[[], object]
    undo: Callable[[], object] | None = None
    finish: Callable[[], object] = lambda: None

    @classmethod
    def attempted(cls, load: Callable[[Any], object], state: Any, current: Any) -> Loading:
        """For an object that can only be tried. Undoing loads a copy of its `current` state."""
        return cls(partial(load, state), partial(load, owned(current)))


class Checkpointable(ABC):
    """One keyword of `save` or `load`, as a part of a checkpoint.

    Attributes:
        backend: the one that its object was built with, if any.
        optimizers: those whose `step()` changes its state.
        warnings: what the user should hear of its `capture` or `check`.
        if_absent: how to warn of a checkpoint without it. None makes that an error.
    """

    kinds: ClassVar[tuple[str, ...]] = ("object",)  # of the parts that it takes
    runs_collectives: ClassVar[bool] = False

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target
        self.backend: Backend | None = None
        self.optimizers: list[Any] = []
        self.warnings: list[str] = []
        self.if_absent: str | None = None

    @abstractmethod
    def capture(self) -> Part:
        """Its state. Tensors stay where they are, and are not copied."""

    @abstractmethod
    def check(self, part: Part, backend: Backend) -> Loading:
        """Raise a `ValueError` if `part` does not fit. Changes nothing."""

    def weights(self) -> Iterable[Tensor]:
        """Tensors that show whether torch has sharded it, as far as looking costs nothing."""
        return ()

    def takes(self, part: Part) -> bool:
        """Whether `part` is of its kind. `convert` can tell a module only by its looks."""
        converted = part.class_name is None and "optimizer" not in (part.kind, *self.kinds)
        return converted or part.kind in self.kinds


def require_same_names(live: Mapping[str, Any], saved: Mapping[str, Any], holder: str) -> None:
    """Raise a `ValueError` that names the keys which only one side has."""
    differences = [
        f"Only the {where} has {some(only)}."
        for where, only in [
            (holder, [name for name in live if name not in saved]),
            ("checkpoint", [name for name in saved if name not in live]),
        ]
        if only
    ]
    if differences:
        raise ValueError(" ".join(differences))


def require_class(saved: str | None, classes: Iterable[type]) -> None:
    """Raise a `ValueError` if the state is known to be of none of these."""
    names = [kind.__name__ for kind in classes]
    if saved is not None and saved not in names:
        raise ValueError(f"It is the state of {saved}, not of {names[0]}.")


def owned(state: Any) -> Any:
    """A copy whose tensors are no views of a file or of live state."""
    return map_tensors(copy_of, state)
