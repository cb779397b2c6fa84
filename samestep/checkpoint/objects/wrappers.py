"""What stands around an optimizer: a framework's proxy, or an algorithm such as Lookahead."""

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
    """The wrappers around an optimizer, outermost first, and it. Else nothing, and `target`."""
    # A scheduler holds an optimizer too, but cannot stand in for it.
    if keyword == "optimizer" or hasattr(target, "zero_grad"):
        layers = [target]
        while len(layers) <= _MAX_LAYERS and (inner := _inside(layers[-1])) is not None:
            layers.append(inner)
        if isinstance(layers[-1], torch.optim.Optimizer):
            # Lightning's proxies take on the class of what they wrap, and so inherit its methods.
            pairs = itertools.pairwise(layers)
            return [it for it, inner in pairs if not _is_proxy(it, inner)], layers[-1]
    return [], target


def _inside(wrapper: Any) -> Any:
    values = {id(it): it for it in getattr(wrapper, "__dict__", {}).values() if it is not wrapper}
    held = [it for it in values.values() if _steps(it)]
    if isinstance(wrapper, ManagedOptimizer):
        return next((it for it in held if _is_proxy(wrapper, it)), None)
    if _steps(inner := getattr(wrapper, "optimizer", None)):
        return inner
    if len(held) != 1:
        return None
    # One that has only some of the parameters, as under ZeRO, is its holder's private matter.
    ours, theirs = (_parameters_of(it) for it in (wrapper, held[0]))
    return held[0] if not ours or list(map(id, ours)) == list(map(id, theirs)) else None


def _steps(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("step", "zero_grad"))


def _is_proxy(wrapper: Any, inner: Any) -> bool:
    return type(inner) in type(wrapper).__bases__[1:]


def _parameters_of(optimizer: Any) -> list[Tensor]:
    return [param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]]


class Wrapper:
    """The state that one wrapper adds to its optimizer's.

    That is its `state_dict()` where this differs from the optimizer's, and the tensors among its
    attributes, which many leave out of it.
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
        inherited = (None, torch.optim.Optimizer.state_dict)
        return getattr(type(self.target), "state_dict", None) not in inherited and hasattr(
            self.target, "load_state_dict"
        )

    def capture(self, inner: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What it adds to `inner`, the state dict of what it wraps, and its own state dict."""
        whole = self.target.state_dict() if self.has_methods else inner
        added = {} if _is_same(whole, inner) else {"state_dict": whole}
        places = {param: place for place, param in enumerate(self._params)}
        slots: dict[str, Any] = {}
        others: dict[str, Any] = {}
        for name, value in self._attributes().items():
            if name in (*self._shared, "param_groups", "defaults"):
                continue
            by_parameter = isinstance(value, Mapping) and (name == "state" or len(value) > 0)
            if by_parameter and all(isinstance(it, Tensor) and it in places for it in value):
                if _is_data(list(value.values()), places):
                    slots[name] = {places[param]: item for param, item in value.items()}
            elif not added and _is_data(value, places) and any(True for _ in tensors_in(value)):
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
        """Whether it can take the state of that class."""
        return class_name in [kind.__name__ for kind in type(self.target).__mro__]

    def load_methods(self, saved: Mapping[str, Any]) -> None:
        """Give it back its state dict. This comes before the optimizer's own, more exact, load."""
        if "state_dict" in saved:
            state = saved["state_dict"]
            sharded = any(map(is_dtensor, self._params))
            live = self.target.state_dict() if sharded else None
            self.target.load_state_dict(copies_like(state, live))

    def load_attributes(self, saved: Mapping[str, Any]) -> None:
        """Give it back the rest, and share again what it shared with the optimizer."""
        for name, by_place in saved.get("slots", {}).items():
            (live := getattr(self.target, name)).clear()
            for place, value in by_place.items():
                live[self._params[place]] = copies_beside(value, self._params[place])
        for name, value in saved.get("attributes", {}).items():
            copied = copies_like(value, getattr(self.target, name, None))
            setattr(
                self.target, name, map_tensors(lambda it: it.to(self._params[0].device), copied)
            )
        for name in self._shared:
            setattr(self.target, name, getattr(self._optimizer, name))

    def _attributes(self) -> dict[str, Any]:
        return dict(getattr(self.target, "__dict__", {}))


def _is_data(value: Any, params: Mapping[Tensor, int]) -> bool:
    return all(
        all(isinstance(key, str | int) for key in path)
        and (
            it not in params if isinstance(it, Tensor) else isinstance(it, int | float | str | None)
        )
        for path, it in leaves(value, 8)
    )


def _is_same(first: Any, second: Any) -> bool:
    """Whether two state dicts, taken one after the other, have the same entries."""

    def entries(state: Any) -> Iterator[tuple[Any, int | None]]:
        # Counts are made anew each time, and larger tensors are the optimizer's own.
        for path, it in leaves(state):
            keys = [id(key) if isinstance(key, Tensor) else key for key in path]
            held = it.local if isinstance(it, LocalShard) else it
            yield keys, id(held) if isinstance(it, Tensor) and it.ndim else None

    alike = isinstance(first, Mapping) and isinstance(second, Mapping)
    return alike and first.keys() == second.keys() and [*entries(first)] == [*entries(second)]
