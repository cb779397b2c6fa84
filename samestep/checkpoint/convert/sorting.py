"""Sorts a nested dict, as people save one, into the parts of a checkpoint."""

from __future__ import annotations

import argparse
import copy
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from samestep._errors import CheckpointError, abbreviate, every
from samestep.checkpoint.convert import vendor_state
from samestep.checkpoint.convert.dcp_files import Unread
from samestep.checkpoint.convert.hdf5_files import Unreadable
from samestep.checkpoint.convert.layouts import FileLayout, unused
from samestep.checkpoint.convert.naming import Ambiguous, infer_names
from samestep.checkpoint.convert.torch_files import Unordered
from samestep.checkpoint.format.saved_objects import SavedObject, from_packed
from samestep.checkpoint.format.values import StateEncoder
from samestep.utils.param_names import plain_names

_KEYWORDS = ("model", "optimizer", "backend", "path")  # of `ss.load`
_MAX_DEPTH = 16
_TORCH_CLASSES = {
    "SGD": {"nesterov", "dampening"},
    "RMSprop": {"alpha", "centered"},
    "Adagrad": {"lr_decay", "initial_accumulator_value"},
}


def sort(content: Any, notes: list[str], *, from_vendor: bool) -> dict[str, SavedObject]:
    """The modules, optimizers and other state in `content`. Loose values go into "extra"."""
    layout = FileLayout(content, notes)
    entries, modules, optimizers = layout.entries, layout.modules, layout.optimizers
    if not modules and not optimizers:
        raise CheckpointError(
            "The file holds no model's or optimizer's state_dict, only: "
            f"{abbreviate(entries) or 'nothing'}."
        )
    steps = next((entries[k] for k in ("global_step", "step") if type(entries.get(k)) is int), None)
    own_names = entries.pop("samestep_param_names", {})
    parts = {name: _module(entries.pop(key)) for name, key in modules.items()}
    weights = {name: part.state for name, part in parts.items()}
    for name, key in optimizers.items():
        optimizer = _SavedOptimizer(name, entries.pop(key), notes)
        parts[name] = optimizer.part(own_names.get(key), weights, steps, from_vendor=from_vendor)
    for name, part in parts.items():
        _require_readable(part.state, name)
    return parts | _others(entries, set(parts), notes)


def _module(state: Mapping[str, Any]) -> SavedObject:
    # Tied weights arrive as views of one storage. As one object, they are stored once.
    views: dict[object, Tensor] = {}

    def once(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided or not value.numel():
            return value
        if isinstance(value, Unread):  # it has no address
            return value
        return views.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), value)

    names = plain_names(list(state))
    kind = Unordered if isinstance(state, Unordered) else dict
    return SavedObject("module", None, kind(zip(names, map(once, state.values()), strict=True)))


class _SavedOptimizer:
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
        *,
        from_vendor: bool,
    ) -> SavedObject:
        grouped = {key for group in self._groups for key in group["params"]}
        if strays := [
            key for key in self._packed["state"] if type(key) is int and key not in grouped
        ]:
            self._notes.append(
                f"The {self._name}'s state for {every(strays)} was left out: no group lists it."
            )
        header = self._packed.get("samestep", {})
        kind = header.get("optimizer")
        if from_vendor and not header:
            kind = vendor_state.from_vendor(self._packed, steps, self._notes)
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
        part = SavedObject("optimizer", kind or self._class(from_vendor), state)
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
        kind = next((name for name, keys in _TORCH_CLASSES.items() if keys <= options.keys()), None)
        if from_vendor and kind != "SGD":
            self._notes.append(f"The {self._name} is no Adam or SGD, and was copied untranslated.")
        return kind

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
        for owners in (first, [it for it in weights if it not in first]):
            for owner in owners if not found else ():
                prefix = "" if owner == "model" else f"{owner}/"
                try:
                    found.append([prefix + it for it in infer_names(self._packed, weights[owner])])
                except Ambiguous as ambiguity:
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


def _require_readable(value: Any, where: str) -> None:
    if isinstance(value, Unreadable):
        raise CheckpointError(
            f"{where} is a {value.kind}, which only cerebras-pytorch can rebuild. Load the file "
            "with it, clone each tensor, and save it again."
        )
    items = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list | tuple) else items:
        _require_readable(item, f"{where}/{key}")


def _others(
    entries: Mapping[str, Any], taken: set[str], notes: list[str]
) -> dict[str, SavedObject]:
    parts, loose = {}, {}
    for key, value in _as_data(entries, "", notes).items():
        if isinstance(value, Mapping) and key not in {*taken, *_KEYWORDS, "extra"}:
            parts[key] = SavedObject("object", None, value)
        else:
            loose[key] = value
    name = unused("extra", {*taken, *parts})
    return parts | ({name: SavedObject("object", None, loose)} if loose else {})


def _as_data(value: Any, where: str, notes: list[str]) -> Any:
    """Paths and classes become their names. A dict loses only the values that are no data."""
    if isinstance(value, PurePath | type):
        return getattr(value, "__name__", str(value))
    if type(value) in (list, tuple) and where.count("/") < _MAX_DEPTH:
        return type(value)(_as_data(item, f"{where}{i}/", notes) for i, item in enumerate(value))
    value = vars(value) if isinstance(value, argparse.Namespace) else value
    if not isinstance(value, Mapping) or where.count("/") >= _MAX_DEPTH:
        return value
    kept: dict[Any, Any] = Counter() if isinstance(value, Counter) else {}
    for key, item in value.items():
        item = _as_data(item, f"{where}{key}/", notes)
        try:
            StateEncoder().encode(item, f"{where}{key}", where.count("/"))
            kept[key] = item
        except CheckpointError as error:
            notes.append(f"{where}{key} was left out: {error}")
    return kept
