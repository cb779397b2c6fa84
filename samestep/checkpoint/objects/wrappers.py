"""Finds an optimizer's wrappers, such as a framework's proxy or Lookahead, and their state."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.engine.lifecycle import ManagedOptimizer
from samestep.state.pieces import LocalShard, copies_beside, copies_like
from samestep.state.slots import is_dtensor
from samestep.utils.trees import leaves, map_tensors, tensors_in

_MAX_LAYERS = 8


def unwrap(target: Any, keyword: str) -> tuple[list[Any], Any]:
    """An optimizer's wrappers, outermost first, and the optimizer. Otherwise `[], target`."""
    # A scheduler holds an optimizer too, but cannot stand in for it.
    if keyword == "optimizer" or hasattr(target, "zero_grad"):
        layers = [target]
        while len(layers) <= _MAX_LAYERS and (inner := _inside(layers[-1])) is not None:
            layers.append(inner)
        if isinstance(layers[-1], torch.optim.Optimizer):
            # Lightning's proxies take on the class of what they wrap, and so inherit its methods.
            pairs = itertools.pairwise(layers)
            return [outer for outer, inner in pairs if not _is_proxy(outer, inner)], layers[-1]
    return [], target


def _inside(wrapper: Any) -> Any:
    values = {id(v): v for v in getattr(wrapper, "__dict__", {}).values() if v is not wrapper}
    held = [value for value in values.values() if _is_optimizer_like(value)]
    if isinstance(wrapper, ManagedOptimizer):
        return next((inner for inner in held if _is_proxy(wrapper, inner)), None)
    if _is_optimizer_like(inner := getattr(wrapper, "optimizer", None)):
        return inner
    if len(held) != 1:
        return None
    # One that has only some of the parameters, as under ZeRO, is its holder's private matter.
    ours, theirs = _parameters_of(wrapper), _parameters_of(held[0])
    return held[0] if not ours or list(map(id, ours)) == list(map(id, theirs)) else None


def _is_optimizer_like(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("step", "zero_grad"))


def _is_proxy(wrapper: Any, inner: Any) -> bool:
    return type(inner) in type(wrapper).__bases__[1:]


def _parameters_of(optimizer: Any) -> list[Tensor]:
    return [param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]]


class Wrapper:
    """The state that one wrapper adds to its optimizer's.

    That is its `state_dict()` where this differs from the optimizer's, and the tensors among its
    attributes, which many leave out of it. If its `state_dict()` adds nothing, the integer
    attributes beside those tensors are saved too, so that Lookahead resumes exactly.
    """

    def __init__(self, target: Any, optimizer: torch.optim.Optimizer) -> None:
        self.target, self._optimizer = target, optimizer
        self._params = _parameters_of(optimizer)
        # torch gives an optimizer new groups and state as it loads, and a wrapper must follow.
        self._shared = [
            name
            for name in ("param_groups", "state")
            if self._attributes().get(name) is getattr(optimizer, name)
        ]

    @property
    def has_methods(self) -> bool:
        """Whether it saves and loads by code of its own."""
        method = getattr(type(self.target), "state_dict", None)
        inherited = method in (None, torch.optim.Optimizer.state_dict)
        return not inherited and hasattr(self.target, "load_state_dict")

    def capture(self, inner: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What it adds to `inner`, the state dict of what it wraps, and its own state dict."""
        whole = self.target.state_dict() if self.has_methods else inner
        added = {} if _is_same(whole, inner) else {"state_dict": whole}
        indices = {param: index for index, param in enumerate(self._params)}
        slots: dict[str, Any] = {}
        others: dict[str, Any] = {}
        for name, value in self._attributes().items():
            if name in (*self._shared, "param_groups", "defaults"):
                continue
            by_parameter = isinstance(value, Mapping) and (name == "state" or len(value) > 0)
            if by_parameter and all(isinstance(key, Tensor) and key in indices for key in value):
                if _is_data(list(value.values()), indices):
                    slots[name] = {indices[param]: item for param, item in value.items()}
            elif not added and _is_data(value, indices) and any(True for _ in tensors_in(value)):
                others[name] = value
        if not added and (slots or others):  # such state comes with a count of steps
            others |= {k: v for k, v in self._attributes().items() if type(v) is int}
        added |= {"slots": slots} if slots else {}
        added |= {"attributes": others} if others else {}
        return {"class": type(self.target).__name__, **added}, whole

    def is_stateless(self, captured: Mapping[str, Any]) -> bool:
        """Whether `capture` found nothing. An empty `state` may just be what torch requires."""
        slots = captured.get("slots", {})
        unused = not slots or (self.has_methods and not any(slots.values()))
        return unused and captured.keys() <= {"class", "slots"}

    def is_a(self, class_name: str) -> bool:
        return class_name in [cls.__name__ for cls in type(self.target).__mro__]

    def load_methods(self, saved: Mapping[str, Any]) -> None:
        """Load the wrapper's state dict. The optimizer's own, more exact, load comes after."""
        if "state_dict" in saved:
            state = saved["state_dict"]
            sharded = any(map(is_dtensor, self._params))
            live = self.target.state_dict() if sharded else None
            self.target.load_state_dict(copies_like(state, live))

    def load_attributes(self, saved: Mapping[str, Any]) -> None:
        """Load the wrapper's attributes, and share again what it shared with the optimizer."""
        for name, by_index in saved.get("slots", {}).items():
            (live := getattr(self.target, name)).clear()
            for index, value in by_index.items():
                live[self._params[index]] = copies_beside(value, self._params[index])
        for name, value in saved.get("attributes", {}).items():
            copied = copies_like(value, getattr(self.target, name, None))
            setattr(self.target, name, map_tensors(lambda t: t.to(self._params[0].device), copied))
        for name in self._shared:
            setattr(self.target, name, getattr(self._optimizer, name))

    def _attributes(self) -> dict[str, Any]:
        return dict(getattr(self.target, "__dict__", {}))


def _is_data(value: Any, params: Mapping[Tensor, int]) -> bool:
    return all(
        all(isinstance(key, str | int) for key in path)
        and (v not in params if isinstance(v, Tensor) else isinstance(v, int | float | str | None))
        for path, v in leaves(value, 8)
    )


def _is_same(first: Any, second: Any) -> bool:
    """Whether two state dicts, taken one after the other, have the same entries."""

    def entries(state: Any) -> Iterator[tuple[Any, int | None]]:
        # Counts are made anew each time, and larger tensors are the optimizer's own.
        for path, leaf in leaves(state):
            keys = [id(key) if isinstance(key, Tensor) else key for key in path]
            held = leaf.local if isinstance(leaf, LocalShard) else leaf
            yield keys, id(held) if isinstance(leaf, Tensor) and leaf.ndim else None

    alike = isinstance(first, Mapping) and isinstance(second, Mapping)
    return alike and first.keys() == second.keys() and [*entries(first)] == [*entries(second)]
