"""`Checkpointable`, the interface through which `save` and `load` reach a live object."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from samestep._errors import abbreviate
from samestep.backends.base import Backend
from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.state.pieces import copy_of
from samestep.utils.trees import map_tensors


@dataclass(frozen=True)
class Loading:
    """Fills one object. Either `apply` cannot fail, or `undo` takes back what it did.

    `finish` cannot fail either, and comes once nothing will be undone.
    """

    apply: Callable[[], object]
    undo: Callable[[], object] | None = None
    finish: Callable[[], object] = lambda: None


class Checkpointable(ABC):
    """Adapts `target`, which was passed to `save` or `load` under the keyword `name`.

    Attributes:
        backend: the one that its object was built with, if any.
        optimizers: those whose `step()` changes its state.
        warnings: those from `capture` or `check`, which are issued afterwards.
        generators: the RNGs that loading it sets.
        unmatched: with `strict=False`, why each key was not loaded. Otherwise None.
    """

    kinds: ClassVar[tuple[str, ...]] = ("object",)  # of the parts that it takes
    runs_collectives: ClassVar[bool] = False
    fits_any_ranks: ClassVar[bool] = False  # even if the ranks that saved it differed

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target
        self.backend: Backend | None = None
        self.optimizers: list[Any] = []
        self.warnings: list[str] = []
        self.generators: list[Any] = []
        self.unmatched: dict[str, str] | None = None

    @abstractmethod
    def capture(self) -> SavedObject:
        """The target's state. Tensors stay where they are, and are not copied."""

    @abstractmethod
    def check(self, part: SavedObject, backend: Backend) -> Loading:
        """How to load `part`, or a `ValueError` if it does not fit. Changes nothing."""

    def weights(self) -> Iterable[Tensor]:
        """The target's main tensors, if cheap to find. They show whether it is sharded."""
        return ()

    def mismatch(self, reason: str, *keys: str) -> None:
        """Raise a `ValueError`, or with `strict=False` record that `keys`, or all, do not fit."""
        if self.unmatched is None:
            raise ValueError(f"{reason} Pass strict=False to load what does fit.")
        for label in [f"{self.name}/{key}" for key in keys] or [self.name]:
            self.unmatched.setdefault(label, reason)

    def match_names(self, live: Collection[str], saved: Collection[str], holder: str) -> None:
        """A `mismatch` for the keys that only one side has."""
        if self.unmatched is None and (reason := differences(live, saved, holder)):
            self.mismatch(reason)
        for key in sorted(set(live) ^ set(saved)):
            self.mismatch(f"Only the {holder if key in live else 'checkpoint'} has it.", key)

    def takes(self, part: SavedObject) -> bool:
        """Whether `part` is of the right kind. `convert` can only guess what is a module."""
        converted = part.class_name is None and "optimizer" not in (part.kind, *self.kinds)
        return converted or part.kind in self.kinds


def differences(live: Collection[str], saved: Collection[str], holder: str) -> str:
    """Names the keys that only one side has, if there are any."""
    sides = [(holder, live, set(saved)), ("checkpoint", saved, set(live))]
    only = [(where, [key for key in keys if key not in others]) for where, keys, others in sides]
    return " ".join(f"Only the {where} has {abbreviate(keys)}." for where, keys in only if keys)


def require_class(saved: str | None, classes: Iterable[type]) -> None:
    """Raise a `ValueError` if the state is known to be of none of these."""
    names = [cls.__name__ for cls in classes]
    if saved is not None and saved not in names:
        raise ValueError(f"The checkpoint has the state of {saved}, not of {names[0]}.")


def owned(state: Any) -> Any:
    """A copy whose tensors are no views of a file or of live state."""
    return map_tensors(copy_of, state)
