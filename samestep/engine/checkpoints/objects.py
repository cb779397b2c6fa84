"""The part of anything that is no module or optimizer."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.engine.checkpoints.checkpointable import (
    Checkpointable,
    Loading,
    owned,
    require_class,
)
from samestep.engine.preconditioner import Preconditioner
from samestep.state.errors import CheckpointError
from samestep.state.parts import Part
from samestep.state.pieces import copies_like
from samestep.state.trees import leaves


@functools.singledispatch
def adapter_for(target: Any, name: str) -> Checkpointable:
    """What saves and loads `target`. Our own classes register theirs, each from its layer."""
    return Saveable(name, target)


def adapts(kind: type) -> Callable[[type[Checkpointable]], type[Checkpointable]]:
    """Marks the `Checkpointable` for `kind` and its subclasses."""

    def register(adapter: type[Checkpointable]) -> type[Checkpointable]:
        adapter_for.register(kind, lambda target, name: adapter(name, target))
        return adapter

    return register


class Saveable(Checkpointable):
    """A foreign object with a state dict, a generator or a dict. Only trying tells what fits."""

    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name, target)
        self._get: Callable[[], Any]
        self._set: Callable[[Any], object]
        self._class_name = type(target).__name__
        if hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
            self._get, self._set = target.state_dict, target.load_state_dict
        elif isinstance(target, torch.Generator):
            self._get, self._set = target.get_state, target.set_state
        elif isinstance(target, MutableMapping):
            self._get, self._set = lambda: dict(target), functools.partial(_refill, target)
            self._class_name = "dict"
        else:
            raise CheckpointError(
                f"{name} is a {type(target).__name__}, which has no state_dict and "
                f"load_state_dict. Put plain values in a dict: progress={{{name!r}: ...}}."
            )

    def weights(self) -> Iterable[Tensor]:
        found = leaves(self.target, 8) if isinstance(self.target, Mapping) else ()
        return (it for _, it in found if isinstance(it, Tensor))

    def capture(self) -> Part:
        return Part("object", self._class_name, self._get())

    def check(self, part: Part, backend: Backend) -> Loading:
        if not isinstance(self.target, Mapping):  # a dict can take any object's state
            require_class(part.class_name, type(self.target).__mro__)
        current = self._get()
        return Loading.attempted(self._set, copies_like(part.state, current), current)


class OwnState(Checkpointable):
    """One of our objects, whose state dict can be checked without being loaded."""

    @abstractmethod
    def check_state(self, state: Any) -> None:
        """Raise a `ValueError` if loading `state` would."""

    def capture(self) -> Part:
        return Part("object", type(self.target).__name__, self.target.state_dict())

    def check(self, part: Part, backend: Backend) -> Loading:
        require_class(part.class_name, type(self.target).__mro__)
        self.check_state(part.state)
        return Loading(lambda: self.target.load_state_dict(owned(part.state)))


@adapts(Preconditioner)
class _PreconditionerState(OwnState):
    runs_collectives = True  # ranks may each hold only some of its state

    def __init__(self, name: str, target: Preconditioner) -> None:
        super().__init__(name, target)
        self.backend, self.optimizers = target.step_config.backend, [target]

    def check_state(self, state: Any) -> None:
        self.target.check_state_dict(state)


def _refill(target: MutableMapping[Any, Any], state: Mapping[Any, Any]) -> None:
    state = dict(state)
    target.clear()
    target.update(state)
