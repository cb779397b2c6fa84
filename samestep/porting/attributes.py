"""Saves the objects that an uncaptured original keeps, as plain data and a list of tensors."""

from __future__ import annotations

import ast
import io
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep._errors import CheckpointError
from samestep.porting.tracing import objects
from samestep.state import pieces

_KEPT = {"kind": "kept"}  # what is not state, such as a method, stays as it is
_CONTAINERS = {"list": list, "tuple": tuple, "deque": deque, "set": set, "dict": dict}


class AttributeEncoder:
    """Gives a tree that JSON can hold, in which each node is a dict with a "kind".

    Args:
        keys: each parameter's key in the state dict.
        kept: the ids of objects that are saved elsewhere, or are the user's.

    Attributes:
        tensors: those that the trees refer to, each by its index under the key "place".
    """

    def __init__(self, keys: Mapping[Tensor, int], kept: Container[int]) -> None:
        self._keys, self._kept, self._seen = keys, kept, dict[int, Any]()
        self.tensors: list[Tensor] = []

    def __call__(self, value: Any, name: str) -> Any:
        if type(value) in (int, float, bool, str, type(None)) or isinstance(value, np.generic):
            return value.item() if isinstance(value, np.generic) else value
        if isinstance(value, Tensor) and value in self._keys:
            return {"kind": "parameter", "key": self._keys[value]}
        if id(value) in self._kept or id(value) in self._seen:
            return _KEPT
        if isinstance(value, Tensor | np.ndarray):
            self.tensors.append(torch.as_tensor(value).detach())
            kind = "tensor" if isinstance(value, Tensor) else "array"
            return {"kind": kind, "place": len(self.tensors) - 1}
        if not isinstance(value, tuple):
            self._seen[id(value)] = value
        if (state := _generator_state(value, name)) is not None:
            return {"kind": "generator", "state": repr(state)}
        held = value.state_dict() if isinstance(value, nn.Module) else objects.contents(value)
        if held is None or isinstance(value, type | types.MethodType | partial):
            return _KEPT
        kinds = (kind for kind, cls in _CONTAINERS.items() if isinstance(value, cls))
        return {
            "kind": next(kinds, f"{type(value).__module__}:{type(value).__name__}"),
            "items": [[self(key, name), self(item, name)] for key, item in held.items()],
            "most": value.maxlen if isinstance(value, deque) else None,
        }


def _generator_state(value: Any, name: str) -> Any:
    if isinstance(value, torch.Generator):
        return bytes(value.get_state().tolist())
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
        return value.bit_generator.state
    has_state = isinstance(value, Iterator | np.random.RandomState | np.random.Generator)
    if has_state and not isinstance(value, io.IOBase):
        raise CheckpointError(
            f"The optimizer's `{name}` is a {type(value).__name__}, whose state cannot be saved. "
            "Keep a number or a tensor in its place."
        )
    return None


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.bit_generator.state = state


class AttributeDecoder:
    """Undoes `AttributeEncoder`, into live objects where there are any. `commit` changes them.

    Args:
        package: new objects are made only of its classes, and without running their code.
    """

    def __init__(
        self, params: Mapping[int, Tensor], tensors: Sequence[Tensor], package: str
    ) -> None:
        self._params, self._tensors, self._package = params, tensors, package
        self._writes: list[Callable[[], object]] = []

    def commit(self) -> None:
        with torch.no_grad():
            for write in self._writes:
                write()

    def __call__(self, saved: Any, live: Any) -> Any:
        if not isinstance(saved, dict) or saved == _KEPT:
            return live if saved == _KEPT else saved
        if "key" in saved:
            return self._params[saved["key"]]
        if "place" in saved:
            return self._tensor(pieces.copy_of(self._tensors[saved["place"]]), saved["kind"], live)
        kind = saved["kind"]
        if live is None or not isinstance(live, _CONTAINERS.get(kind, object)):
            live = self._empty(kind, saved.get("most"))
        if "state" in saved:
            state = ast.literal_eval(saved["state"])
            self._writes.append(partial(_set_generator_state, live, state))
            return live
        is_module = isinstance(live, nn.Module)
        held = (live.state_dict() if is_module else objects.contents(live)) or {}
        pairs = ((self(key, None), item) for key, item in saved["items"])
        items = {key: self(item, held.get(key)) for key, item in pairs}
        if kind == "tuple":
            return getattr(live, "_make", tuple)(items.values())
        self._writes += [] if is_module else [partial(objects.refill, live, items)]
        return live

    def _tensor(self, value: Tensor, kind: str, live: Any) -> Any:
        if kind == "array":
            return value.numpy()
        if not isinstance(live, Tensor) or (live.shape, live.dtype) != (value.shape, value.dtype):
            return value.to(next(iter(self._params.values())).device)
        self._writes.append(partial(live.copy_, value))
        return live

    def _empty(self, kind: str, most: int | None) -> Any:
        if kind in _CONTAINERS:
            return deque(maxlen=most) if kind == "deque" else _CONTAINERS[kind]()
        module, _, name = kind.partition(":")
        cls: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        is_plain = isinstance(cls, type) and not issubclass(cls, nn.Module)
        if not is_plain or module.partition(".")[0] != self._package:
            raise ValueError(
                f"The saved state has a {name or kind} that the optimizer has not made yet. Take "
                "one step, and then load."
            )
        return object.__new__(cls)


def as_dicts(saved: Any, params: Mapping[int, Tensor], tensors: Sequence[Tensor]) -> Any:
    """An encoded tree as nested dicts, with the keys that `objects.contents` gives."""
    if not isinstance(saved, dict):
        return saved
    if "key" in saved or "place" in saved:
        return params[saved["key"]] if "key" in saved else tensors[saved["place"]]
    nested = partial(as_dicts, params=params, tensors=tensors)
    return {nested(key): nested(item) for key, item in saved.get("items", ())}
