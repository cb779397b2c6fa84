"""Saves and loads all but modules and optimizers: state dicts, dicts, `Batches` and RNG states."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep._errors import CheckpointError
from samestep.backends.base import Backend
from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.checkpoint.objects.base import Checkpointable, Loading, owned, require_class
from samestep.data import Batches
from samestep.engine.preconditioner import Preconditioner
from samestep.loop import seeding
from samestep.loop.loop_state import loop_state
from samestep.state import dtensors, pieces
from samestep.state.pieces import copies_like
from samestep.state.slots import is_dtensor
from samestep.utils.trees import items_of, leaves, tensors_in, with_items


@functools.singledispatch
def adapter_for(target: Any, name: str) -> Checkpointable:
    """What saves and loads `target`. Our own classes register theirs, each from its layer."""
    if isinstance(target, MutableMapping) and not hasattr(type(target), "load_state_dict"):
        return DictState(name, target)
    return Saveable(name, target)


def adapts(cls: type) -> Callable[[type[Checkpointable]], type[Checkpointable]]:
    """Registers the decorated `Checkpointable` for `cls` and its subclasses."""

    def register(adapter: type[Checkpointable]) -> type[Checkpointable]:
        adapter_for.register(cls, lambda target, name: adapter(name, target))
        return adapter

    return register


class Saveable(Checkpointable):
    """A third-party object with a state dict, or a generator. Only loading shows what fits."""

    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name, target)
        self._get: Callable[[], Any]
        self._set: Callable[[Any], object]
        if hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
            self._get, self._set = target.state_dict, target.load_state_dict
        elif isinstance(target, torch.Generator):
            self._get, self._set = target.get_state, target.set_state
            self.generators = [target]
        else:
            raise CheckpointError(
                f"{name} is a {type(target).__name__}, which has no state_dict and "
                f"load_state_dict. Put plain values in a dict: progress={{{name!r}: ...}}."
            )

    def capture(self) -> SavedObject:
        return SavedObject("object", type(self.target).__name__, self._get())

    def check(self, part: SavedObject, backend: Backend) -> Loading:
        if not isinstance(self.target, Mapping):
            require_class(part.class_name, type(self.target).__mro__)
        current = self._get()
        state = copies_like(part.state, current)
        return Loading(partial(self._set, state), partial(self._set, owned(current)))


class DictState(Checkpointable):
    """A dict, which takes any object's state. Others may hold its values, so it loads in place.

    Attributes:
        owners: who fills the memory at each `_address`. A dict may hold mere views of a model's
            weights, or one placeholder for several values.
    """

    owners: dict[object, object]

    @classmethod
    def find_owners(cls, objects: Collection[Checkpointable]) -> None:
        """Give the dicts among `objects` one `owners`, in which the others' weights are taken."""
        if dicts := [obj for obj in objects if isinstance(obj, cls)]:
            others = (obj for obj in objects if obj not in dicts)
            owners: Any = {_address(weight): obj for obj in others for weight in obj.weights()}
            for obj in dicts:
                obj.owners = owners

    def weights(self) -> Iterable[Tensor]:
        return (leaf for _, leaf in leaves(self.target, 8) if isinstance(leaf, Tensor))

    def capture(self) -> SavedObject:
        return SavedObject("object", "dict", dict(self.target))

    def check(self, part: SavedObject, backend: Backend) -> Loading:
        writes: list[Callable[[], object]] = []

        def refilled(live: Any, saved: Any, path: tuple[Any, ...]) -> Any:
            """What belongs in the place of `live`: itself, wherever it can take `saved`."""
            items, held, where = items_of(saved), items_of(live), "/".join(map(str, path[1:]))
            free = _is_parameter(live) or self.owners.setdefault(_address(live), path) == path
            if free and _can_hold(live, saved):
                pieces.reserve(saved, live)
                fill = np.copyto if isinstance(live, np.ndarray) else partial(pieces.fill, backend)
                writes.append(partial(fill, live, saved))
            elif _is_parameter(live):
                self.mismatch(f"{where} was not saved with shape {tuple(live.shape)}.", where)
            elif items is None or held is None:
                return copies_like(saved, live)
            else:  # a parameter that the checkpoint lacks must not just vanish
                for key in held.keys() - items.keys():
                    if any(map(_is_parameter, tensors_in(held[key]))):
                        items[key] = [] if isinstance(held[key], list | tuple) else {}
                items = {key: refilled(held.get(key), v, (*path, key)) for key, v in items.items()}
                container = MutableMapping if isinstance(saved, Mapping) else list
                if not isinstance(live, container) or (not free and len(path) > 1):
                    return with_items(saved, items)
                writes.append(partial(_refill, live, items))
            return live

        def apply() -> None:
            with backend.initializing():
                for write in writes:
                    write()

        refilled(self.target, dict(part.state), (self.name,))
        return Loading(apply)


class OwnState(Checkpointable):
    """One of our objects, whose state dict can be checked without being loaded."""

    def check_state(self, state: Any) -> None:
        """Raise a `ValueError` if loading `state` would."""
        self.target.check_state_dict(state)

    def capture(self) -> SavedObject:
        return SavedObject("object", type(self.target).__name__, self.target.state_dict())

    def check(self, part: SavedObject, backend: Backend) -> Loading:
        require_class(part.class_name, type(self.target).__mro__)
        self.check_state(part.state)
        return Loading(lambda: self.target.load_state_dict(owned(part.state)))


@adapts(Preconditioner)
class _PreconditionerState(OwnState):
    runs_collectives = True  # ranks may each hold only some of its state

    def __init__(self, name: str, target: Preconditioner) -> None:
        super().__init__(name, target)
        self.backend, self.optimizers = target.step_config.backend, [target]


def _address(value: object) -> object:
    """Equal for tensors that begin at the same memory, and otherwise only for one object."""
    local = dtensors.local_of(value) if isinstance(value, Tensor) and is_dtensor(value) else value
    if isinstance(local, Tensor) and torch._C._has_storage(local):  # noqa: SLF001
        return local.untyped_storage()._cdata, local.storage_offset()  # noqa: SLF001
    return id(value)


def _is_parameter(value: object) -> bool:
    trained = isinstance(value, Tensor) and value.is_leaf and value.requires_grad
    return trained or isinstance(value, torch.nn.Parameter)


def _can_hold(live: Any, saved: Any) -> bool:
    """A parameter keeps its dtype, as a model's does. Anything else may be a mere placeholder."""
    if isinstance(live, np.ndarray) and isinstance(saved, np.ndarray):
        return live.flags.writeable and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    if not (isinstance(live, Tensor) and isinstance(saved, Tensor)) or live.shape != saved.shape:
        return False
    expanded = live.is_cpu and 0 in live.stride() and live.numel() > 1
    writable = live.is_leaf and not (live.is_meta or live.is_inference() or expanded)
    return writable and (_is_parameter(live) or live.dtype == saved.dtype)


def _refill(container: Any, items: dict[Any, Any]) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(items.values())
    else:
        container.update(items)


@adapts(Batches)
class _BatchesState(OwnState):
    fits_any_ranks = True  # as far as its own check allows

    def __init__(self, name: str, target: Batches) -> None:
        super().__init__(name, target)
        self.backend = target.backend


class RandomState(Checkpointable):
    """The current state of the RNGs that `backend.seed` sets. Its part is called `backend`."""

    CLASS_NAME = "RandomState"

    def __init__(self, backend: Backend) -> None:
        super().__init__("backend", backend)
        self.exists = loop_state(backend).seeded
        self.generators = seeding.generators_of(backend)

    def capture(self) -> SavedObject:
        return SavedObject("object", self.CLASS_NAME, seeding.capture(self.target))

    def check(self, part: SavedObject, backend: Backend) -> Loading:
        return Loading(seeding.restorer(self.target, part.state))
