"""How each kind of live object becomes a part of a checkpoint, and takes one back."""

from __future__ import annotations

import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.engine.checkpoints import state_dicts
from samestep.engine.optimizer import Optimizer
from samestep.engine.preconditioner import Preconditioner
from samestep.optimizers.dgc_memory import DGCSGDMemory
from samestep.state.errors import CheckpointError, some
from samestep.state.names import plain_name, plain_names
from samestep.state.parts import (
    Part,
    drop_our_slots,
    for_torch,
    from_packed,
    parameter_names,
    to_packed,
)
from samestep.state.shards import bytes_of
from samestep.state.trees import map_tensors
from samestep.state.values import Residual


@dataclass(frozen=True)
class Loading:
    """Fills one object. Either `apply` cannot fail, or `undo` takes back what it did."""

    apply: Callable[[], object]
    undo: Callable[[], object] | None = None


class Saveable(ABC):
    """A live object."""

    kind: ClassVar[str]

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target

    @abstractmethod
    def capture(self) -> Part:
        """Its state. Tensors stay where they are, and are not copied."""

    @abstractmethod
    def check(self, part: Part, backend: Backend) -> Loading:
        """Raise a `ValueError` if `part` does not fit. Changes nothing."""


def saveables(objects: Mapping[str, Any]) -> dict[str, Saveable]:
    """Each object in the wrapper for its kind."""
    modules = {name: it for name, it in objects.items() if isinstance(it, nn.Module)}
    wrapped: dict[str, Saveable] = {}
    for name, target in objects.items():
        # Accelerate and Lightning wrap an optimizer in another.
        while isinstance(target, torch.optim.Optimizer) and hasattr(target, "optimizer"):
            target = target.optimizer
        if name in modules:
            wrapped[name] = _Module(name, target)
        elif isinstance(target, torch.optim.Optimizer) and not isinstance(target, Preconditioner):
            wrapped[name] = _Optimizer(name, target, modules)
        else:
            wrapped[name] = _Object(name, target)
    return wrapped


class _Module(Saveable):
    kind = "module"

    def capture(self) -> Part:
        # With `keep_vars`, tied weights are one object, and so are stored once.
        return Part(self.kind, type(self.target).__name__, self._entries()[1])

    def check(self, part: Part, backend: Backend) -> Loading:
        (keys, live), saved = self._entries(), part.state
        tensors = {name: value for name, value in live.items() if isinstance(value, Tensor)}
        # Trainer, for one, saves a tied weight under only one of its names.
        values = {tensor: saved[name] for name, tensor in tensors.items() if name in saved}
        saved = {name: values[it] for name, it in tensors.items() if it in values} | saved
        require_same_names(live, saved, "model")
        self._check_tensors(tensors, saved)
        own = set(map(id, itertools.chain(self.target.parameters(), self.target.buffers())))
        hooked = any(
            module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks  # noqa: SLF001
            for module in self.target.modules()
        )
        if hooked or not all(id(value) in own for value in live.values()):
            # Only the module knows where its extra state goes, or what its hooks must hear.
            def load(state: dict[str, Any]) -> None:
                with backend.initializing():
                    self.target.load_state_dict(state)

            whole = {
                key: saved[name] if id(live[name]) in own else _owned(saved[name])
                for key, name in zip(keys, live, strict=True)
            }
            with backend.initializing():
                return _attempted(load, whole, self.target.state_dict())

        def apply() -> None:
            with backend.initializing():
                for tensor, name in {tensor: name for name, tensor in tensors.items()}.items():
                    backend.assign(tensor, saved[name])

        return Loading(apply)

    def _entries(self) -> tuple[list[str], dict[str, Any]]:
        state = self.target.state_dict(keep_vars=True)
        if lazy := [key for key, value in state.items() if nn.parameter.is_lazy(value)]:
            raise CheckpointError(f"{some(lazy)} have no shapes yet. Call the model once first.")
        return list(state), dict(zip(plain_names(list(state)), state.values(), strict=True))

    def _check_tensors(self, live: Mapping[str, Tensor], saved: Mapping[str, Any]) -> None:
        first_names: dict[Tensor, str] = {}
        misfits, cast = [], []
        for name, tensor in live.items():
            value, first = saved[name], first_names.setdefault(tensor, name)
            if tensor.is_meta or hasattr(tensor, "full_tensor"):
                misfits.append(f"{name} is sharded or on the meta device")
            elif not isinstance(value, Tensor):
                misfits.append(f"{name} was saved as no tensor")
            elif value.shape != tensor.shape:
                misfits.append(f"{name} has shape {tuple(value.shape)}, not {tuple(tensor.shape)}")
            elif value is not saved[first] and not _equal(value, saved[first]):
                misfits.append(f"{name} is tied to {first}, but was saved with other values")
            elif value.dtype != tensor.dtype:
                cast.append(f"{name} ({value.dtype} to {tensor.dtype})")
        if misfits:
            raise ValueError(f"{some(misfits)}.")
        if cast:
            warnings.warn(f"Loading the {self.name} converts {some(cast, 3)}.", stacklevel=7)


class _Optimizer(Saveable):
    """One of ours, or of torch's."""

    kind = "optimizer"

    def __init__(self, name: str, target: Any, modules: Mapping[str, nn.Module]) -> None:
        super().__init__(name, target)
        self._params = [param for group in target.param_groups for param in group["params"]]
        # Every name that each parameter goes by, the best first.
        self._names: dict[Tensor, list[str]] = {param: [] for param in self._params}
        for owner, module in modules.items():
            named = dict(module.named_parameters(remove_duplicate=False))
            for key, param in zip(plain_names(list(named)), named.values(), strict=True):
                self._names.get(param, []).append(key if owner == "model" else f"{owner}/{key}")
        for group in target.param_groups:
            for key, param in zip(group.get("param_names", ()), group["params"], strict=False):
                self._names[param].append(plain_name(key))

    def capture(self) -> Part:
        optimizer, packed = self.target, self.target.state_dict()
        if isinstance(optimizer, Optimizer):  # whose `state_dict` counts in floats, to suit torch
            keys = [key for group in packed["param_groups"] for key in group["params"]]
            for key, param in zip(keys, self._params, strict=True):
                for name, slot in optimizer.state_store.slots.get(param, {}).items():
                    tensor = optimizer.state[param][name]
                    packed["state"][key][name] = Residual(tensor) if slot.per_rank else tensor
        names = self._best_names()
        if names is None:
            warnings.warn(
                f"The {self.name}'s parameters have no distinct names, so loading can match them "
                "only by position. Pass the model too, or build it from named_parameters().",
                stacklevel=2,
            )
        state = from_packed(packed, names, "positions" if names is None else "given")
        algorithm = packed.get("samestep", {}).get("optimizer", type(optimizer).__name__)
        return Part(self.kind, algorithm, state)

    def check(self, part: Part, backend: Backend) -> Loading:
        optimizer = self.target
        labels = self._match(part.state)
        packed = self._in_our_order(part.state, labels)
        if isinstance(optimizer, Optimizer):
            packed["samestep"] = {"optimizer": part.class_name, "updates": part.state["updates"]}
            optimizer.check_state_dict(packed, labels)
            return Loading(partial(optimizer.load_state_dict, packed))
        return self._check_for_torch(part, packed, labels)

    def _check_for_torch(self, part: Part, packed: dict[str, Any], labels: list[str]) -> Loading:
        optimizer = self.target
        _require_class(part, optimizer)
        for group in packed["param_groups"] if part.class_name is None else ():
            if missing := optimizer.defaults.keys() - group.keys() - _NEWER_TORCH_OPTIONS:
                raise ValueError(f"It is another optimizer's state: it lacks {some(missing)}.")
        for key, state in packed["state"].items():
            for name, value in state.items():
                shape = self._params[key].shape
                if name in _TORCH_SLOTS and isinstance(value, Tensor) and value.shape != shape:
                    raise ValueError(f"{name} of {labels[key]} has shape {tuple(value.shape)}.")
        packed = _owned(packed)
        for_torch(packed)
        if lost := drop_our_slots(packed):
            warnings.warn(f"torch's optimizer has no use for the saved {some(lost)}.", stacklevel=6)
        for ours, saved in zip(optimizer.param_groups, packed["param_groups"], strict=True):
            saved.update({key: value for key, value in ours.items() if key not in saved})
        # torch replaces its state and its groups, so the old ones need no copy.
        before = {"state": optimizer.state, "param_groups": optimizer.param_groups}
        return Loading(
            partial(optimizer.load_state_dict, packed), partial(vars(optimizer).update, before)
        )

    def _best_names(self) -> list[str] | None:
        names = [self._names[param][0] for param in self._params if self._names[param]]
        return names if len(set(names)) == len(self._params) else None

    def _match(self, state: dict[str, Any]) -> list[str]:
        """The saved name of each of our parameters."""
        saved, naming = parameter_names(state), state["names"]
        if naming == "positions" or (naming == "inferred" and self._best_names() is None):
            if len(saved) != len(self._params):
                raise ValueError(f"It has {len(saved)} parameters, not {len(self._params)}.")
            return saved
        if self._best_names() is None:
            raise ValueError(
                "Its state is keyed by name, but this optimizer's parameters have no distinct "
                "names. Pass the model too, or build the optimizer from named_parameters()."
            )
        known = set(saved)
        aliases = (self._names[param] for param in self._params)
        labels = [next((name for name in names if name in known), names[0]) for names in aliases]
        require_same_names(dict.fromkeys(labels), dict.fromkeys(saved), "optimizer")
        if naming == "inferred" and labels != saved:
            warnings.warn(
                f"The {self.name} was matched by names that were inferred from the model's order. "
                "If the one that was saved had this one's order instead, match by position: build "
                "it without names, and load it without the model.",
                stacklevel=7,
            )
        return labels

    def _in_our_order(self, state: dict[str, Any], labels: list[str]) -> dict[str, Any]:
        """torch's form of the state, with the groups and parameters as this optimizer has them."""
        groups, remaining = [], iter(labels)
        for index, group in enumerate(self.target.param_groups):
            names = list(itertools.islice(remaining, len(group["params"])))
            candidates = [*state["groups"][index : index + 1], *state["groups"]]
            saved = next((it for it in candidates if set(it["params"]) == set(names)), None)
            if saved is None:
                raise ValueError(f"{some(names)} form a group here, but did not when saved.")
            groups.append({"options": _owned(saved["options"]), "params": names})
        return to_packed(state | {"groups": groups, "names": "positions"})


# State that has its parameter's shape in all of torch's optimizers, which check none.
_TORCH_SLOTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")
_NEWER_TORCH_OPTIONS = {*state_dicts.NOT_OPTIONS, "maximize", "decoupled_weight_decay"}


class _Object(Saveable):
    """Anything else."""

    kind = "object"

    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name, target)
        self._get: Callable[[], Any]
        self._set: Callable[[Any], object]
        if hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
            self._get, self._set = target.state_dict, target.load_state_dict
        elif isinstance(target, torch.Generator):
            self._get, self._set = target.get_state, target.set_state
        elif isinstance(target, MutableMapping):
            self._get, self._set = partial(dict, target), partial(_refill, target)
        else:
            raise CheckpointError(
                f"{name} is a {type(target).__name__}, which has no state_dict and "
                f"load_state_dict. Put plain values in a dict: progress={{{name!r}: ...}}."
            )

    def capture(self) -> Part:
        state = self._get()
        if isinstance(self.target, DGCSGDMemory):
            state = map_tensors(Residual, state)
        is_plain = isinstance(self.target, Mapping) and not hasattr(self.target, "state_dict")
        return Part(self.kind, "dict" if is_plain else type(self.target).__name__, state)

    def check(self, part: Part, backend: Backend) -> Loading:
        if not isinstance(self.target, Mapping):  # a dict can take any object's state
            _require_class(part, self.target)
        if isinstance(self.target, Preconditioner):
            self.target.check_state_dict(part.state)
            return Loading(lambda: self._set(_owned(part.state)))
        return _attempted(self._set, _owned(part.state), self._get())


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


def _require_class(part: Part, target: Any) -> None:
    # AdamW is a subclass of Adam, so an optimizer's ancestors say nothing.
    classes = type(target).__mro__[: 1 if part.kind == "optimizer" else None]
    if part.class_name not in [None, *(ancestor.__name__ for ancestor in classes)]:
        raise ValueError(f"It is the state of {part.class_name}, not of {classes[0].__name__}.")


def _attempted(load: Callable[[Any], object], state: Any, current: Any) -> Loading:
    return Loading(partial(load, state), partial(load, _owned(current)))


def _owned(state: Any) -> Any:
    """A copy whose tensors are no views of a file or of live state."""
    return map_tensors(lambda tensor: tensor.detach().clone(), state)


def _equal(first: Tensor, second: Any) -> bool:
    alike = isinstance(second, Tensor) and first.dtype == second.dtype
    return alike and bytes_of(first) == bytes_of(second)


def _refill(target: MutableMapping[Any, Any], state: Mapping[Any, Any]) -> None:
    state = dict(state)
    target.clear()
    target.update(state)
