"""Works out what a saved optimizer's file does not say: its class, steps and parameters' names.

Names are inferred from shapes, assuming that each group lists its parameters in the model's order,
as `parameters()` and filters of it do. Buffers and frozen weights may lie between them.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from samestep._errors import every
from samestep.checkpoint.convert import vendor_state
from samestep.checkpoint.convert.torch_files import Unordered
from samestep.checkpoint.format.saved_objects import SavedObject, from_packed
from samestep.utils.param_names import plain_names

Shape = tuple[int, ...] | None  # None for a parameter without state, which could be any
Trail = tuple[Any, int, str] | None  # the trail so far, then a group and the name that it took

_BUFFERS = ("running_mean", "running_var")
_MAX_WORK = 500_000
_TORCH_CLASSES = {
    "SGD": {"nesterov", "dampening"},
    "RMSprop": {"alpha", "centered"},
    "Adagrad": {"lr_decay", "initial_accumulator_value"},
}


class SavedOptimizer:
    """Makes a part of a packed state dict, and works out what that leaves unsaid."""

    def __init__(self, name: str, packed: Mapping[str, Any], notes: list[str]) -> None:
        self._name, self._notes = name, notes
        self._groups = [dict(group) for group in packed["param_groups"]]
        state = {key: copy.copy(slots) for key, slots in packed["state"].items()}
        self._packed = {**packed, "state": state, "param_groups": self._groups}

    def part(
        self,
        names: list[str] | None,
        weights: Mapping[str, Mapping[str, Any]],
        steps: int | None,
        from_vendor: bool,
    ) -> SavedObject:
        grouped = {key for group in self._groups for key in group["params"]}
        numbered = (key for key in self._packed["state"] if type(key) is int)
        if strays := [key for key in numbered if key not in grouped]:
            self._notes.append(
                f"The {self._name}'s state for {every(strays)} was left out: no group lists it."
            )
        header = self._packed.get("samestep", {})
        class_name = header.get("optimizer")
        if from_vendor and not header:
            class_name = vendor_state.from_vendor(self._packed, steps, self._notes)
        names, source = (names, "given") if names else self._names(weights)
        state = from_packed(self._packed, names, source)
        counted = any("step" in slots for slots in state["slots"].values())
        if not header and steps is not None and (from_vendor or not counted):
            state["updates"] = steps
        elif state["slots"] and not counted:
            self._notes.append(
                f"The {self._name} has no count of its steps, so a schedule of the step would "
                "start again from 0."
            )
        part = SavedObject("optimizer", class_name or self._class(from_vendor), state)
        part.check()
        return part

    def _class(self, from_vendor: bool) -> str | None:
        options = self._groups[0] if self._groups else {}
        if {"betas", "amsgrad"} <= options.keys():
            if "decoupled_weight_decay" in options:
                decoupled = all(group["decoupled_weight_decay"] for group in self._groups)
                return "AdamW" if decoupled else "Adam"
            if any(group.get("weight_decay") for group in self._groups):
                self._notes.append(
                    f"The {self._name} could be Adam or AdamW, which torch before 2.6 saved alike. "
                    "The class that loads it decides how its weight decay acts."
                )
            return None
        cls = next((name for name, keys in _TORCH_CLASSES.items() if keys <= options.keys()), None)
        if from_vendor and cls != "SGD":
            self._notes.append(f"The {self._name} is not Adam or SGD, and was copied untranslated.")
        return cls

    def _names(self, weights: Mapping[str, Mapping[str, Any]]) -> tuple[list[str] | None, str]:
        keys = [key for group in self._groups for key in group["params"]]
        given = [name for group in self._groups for name in group.get("param_names", ())]
        if not given and all(isinstance(key, str) for key in keys):  # as FSDP keys it
            given = keys
        if len(set(given)) == len(keys):
            return plain_names(given), "given"
        found: list[list[str]] = []
        reason = "it holds no model to take them from"
        # An average of the model has its shapes too, so the model comes first.
        # A further optimizer may as well be a further model's.
        first = ["model"] * ("model" in weights and self._name == "optimizer")
        for owners in (first, [name for name in weights if name not in first]):
            for owner in owners if not found else ():
                prefix = "" if owner == "model" else f"{owner}/"
                try:
                    found.append([prefix + n for n in _infer_names(self._packed, weights[owner])])
                except _Ambiguous as ambiguity:
                    reason = str(ambiguity)
        if len(found) == 1:
            self._notes.append(
                f"The file has no names for the {self._name}'s parameters. They were inferred from "
                "the shapes, on the assumption that each group is in the model's order."
            )
            return found[0], "inferred"
        self._notes.append(
            f"The file has no names for the {self._name}'s parameters, and "
            f"{'several of its models fit' if found else reason}. It will load by position, as in "
            "torch: build the optimizer with the same groups, in the same order."
        )
        return None, "positions"


class _Ambiguous(Exception):
    """The names cannot be inferred. The message says why."""


def _infer_names(packed: Mapping[str, Any], weights: Mapping[str, Any]) -> list[str]:
    """The one way to give each parameter a name in `weights`, in the order of the groups."""
    if isinstance(weights, Unordered):
        raise _Ambiguous("the model's files do not keep its weights in order")
    groups = [
        [_shape(packed["state"].get(key, {})) for key in group["params"]]
        for group in packed["param_groups"]
    ]
    candidates: dict[int, tuple[str, Shape]] = {}  # a tied weight goes by its first name
    for name, value in weights.items():
        if isinstance(value, Tensor) and value.is_floating_point() and not name.endswith(_BUFFERS):
            candidates.setdefault(id(value), (name, tuple(value.shape)))
    ways = _ways(groups, list(candidates.values()))
    if not ways:
        raise _Ambiguous("the shapes of its state do not follow the order of the model's weights")
    first, *others = (_names(trail, len(groups)) for trail in ways)
    if others:
        position = next(i for i, name in enumerate(first) if name != others[0][i])
        raise _Ambiguous(
            f"parameter {position} could be {first[position]} or {others[0][position]}"
        )
    return first


def _shape(state: Mapping[str, Any]) -> Shape:
    shapes = {tuple(value.shape) for value in state.values() if isinstance(value, Tensor)} - {()}
    return shapes.pop() if len(shapes) == 1 else None


def _ways(groups: list[list[Shape]], candidates: list[tuple[str, Shape]]) -> list[Trail]:
    """Up to two ways of dealing the candidates out to the groups, each in order."""
    goal, work = tuple(map(len, groups)), 0
    # By how many names each group has taken.
    frontier: dict[tuple[int, ...], list[Trail]] = {(0,) * len(groups): [None]}
    for position, (name, shape) in enumerate(candidates):
        reached: dict[tuple[int, ...], list[Trail]] = {}
        for taken, trails in frontier.items():
            moves = [(taken, trails)] if sum(goal) - sum(taken) < len(candidates) - position else []
            for index, (group, count) in enumerate(zip(groups, taken, strict=True)):
                if count < len(group) and group[count] in (shape, None):
                    after = (*taken[:index], count + 1, *taken[index + 1 :])
                    moves.append((after, [(trail, index, name) for trail in trails]))
            for after, longer in moves:
                reached[after] = (reached.get(after, []) + longer)[:2]
            if (work := work + len(groups)) > _MAX_WORK:
                raise _Ambiguous("too many of its groups hold parameters of the same shapes")
        frontier = reached
    return frontier.get(goal, [])


def _names(trail: Trail, count: int) -> list[str]:
    groups: list[list[str]] = [[] for _ in range(count)]
    while trail is not None:
        trail, index, name = trail
        groups[index].append(name)
    return [name for group in groups for name in reversed(group)]
