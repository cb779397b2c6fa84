"""Reads the original's state dicts, and those that its port saved with fewer slots."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.engine.rules.schedules import ParamGroup
from samestep.engine.state_dicts import match_groups
from samestep.porting.attributes import as_dicts
from samestep.porting.capture.instances import NUMBER
from samestep.porting.capture.layouts import COUNT, PHASE, StateLayout, phase_key
from samestep.porting.capture.slots import SlotTable
from samestep.porting.groups import plain_options
from samestep.porting.ir.graph import SELF, Key, Owner, TensorKind
from samestep.porting.lowering.pipeline import Pipeline
from samestep.porting.tracing import objects
from samestep.porting.tracing.refusal import Refusal, as_error
from samestep.state.slots import MASK, REMAINDER, STEP

#: An uncaptured original saves its changing attributes as text, with their tensors beside them.
ATTRIBUTES, TENSORS = "attributes", "attribute_tensors"
_OURS = {COUNT, ("state", REMAINDER.name), ("state", MASK.name)}  # what our optimizers add


def is_captured(saved: Mapping[str, Any]) -> bool:
    """Whether a state dict holds slots, as a captured step's does."""
    return "shared_state" in saved


def updates_in(saved: Mapping[str, Any]) -> int:
    """How many updates a state dict has seen. The original's may show that only in its counts."""
    holders = (*saved.get("state", {}).values(), *saved.get("param_groups", ()))
    steps = (int(held.get(STEP.name, 0)) for held in holders if isinstance(held, dict))
    return int(saved.get("samestep", {}).get("updates") or max(steps, default=0))


def require_fit(saved: Mapping[str, Any], groups: list[ParamGroup], lineage: list[str]) -> None:
    """Raise a `ValueError` for what an original that steps as itself could not go on from."""
    if (saved_by := saved.get("samestep", {}).get("optimizer")) not in (None, *lineage):
        raise ValueError(f"{lineage[0]} cannot continue from the state of {saved_by}.")
    in_order_of(groups, saved)


def in_order_of(groups: list[ParamGroup], saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved`, with its groups and parameters as in `groups`, by name where both have names."""
    if "param_groups" not in saved:  # it is in a form of the original's own
        return dict(saved)
    ordered = [
        {name: value for name, value in theirs.items() if name != "param_names"} | {"params": keys}
        for _, theirs, keys in match_groups(groups, saved["param_groups"])
    ]
    return {**saved, "param_groups": ordered}


def in_our_form(
    saved: dict[str, Any], pipeline: Pipeline, first_value: Callable[[Key], Any]
) -> dict[str, Any]:
    """A state dict of the original's or of its port's, with the slots that the port has now."""
    if not {"state", "param_groups"} <= saved.keys():
        return saved
    if is_captured(saved):
        return _with_phases(saved, pipeline.table)
    more = sorted(saved.keys() - {"state", "param_groups", "samestep", ATTRIBUTES, TENSORS})
    if more and pipeline.ctor.kind.load_state_dict is not torch.optim.Optimizer.load_state_dict:
        reason = f"has saved {more}, which only its own `load_state_dict` can load."
        fix = "Take those keys out, and set them on the port before its first step."
        raise as_error(Refusal("python-state", reason, fix), pipeline.ctor.kind)
    saved = _translated(saved, pipeline, first_value)
    groups = [plain_options(g) | {"params": g["params"]} for g in saved["param_groups"]]
    return saved | {"param_groups": groups}


def _with_phases(saved: dict[str, Any], table: SlotTable) -> dict[str, Any]:
    """A port's state dict, which may be from before its parameters had phase slots."""
    own = (names for owner, names in table.names.items() if owner.level == "param")
    phases = {name: 1 for names in own for key, name in names.items() if key.path == PHASE}
    states = {
        key: phases | held if isinstance(held, dict) and held.get(STEP.name) else held
        for key, held in saved["state"].items()
    }
    return saved | {"state": states}


def _translated(
    saved: Mapping[str, Any], pipeline: Pipeline, first_value: Callable[[Key], Any]
) -> dict[str, Any]:
    """The original's state dict, as its port would have saved it."""
    machine, groups = pipeline.machine, saved["param_groups"]
    if [len(group["params"]) for group in groups] != list(map(len, machine.instance.members)):
        return dict(saved)  # the engine reports that mismatch
    keys = {
        key: index
        for group, members in zip(groups, machine.instance.members, strict=True)
        for key, index in zip(group["params"], members, strict=True)
    }
    params = {key: pipeline.ctor.params[index] for key, index in keys.items()}
    attributes = {
        name: as_dicts(json.loads(text), params, saved[TENSORS])
        for name, text in saved.get(ATTRIBUTES, {}).items()
    }
    state = {}
    shared: dict[str, Tensor] = {}
    for key, index in keys.items():
        if held := saved["state"].get(key, {}) | attributes.get("state", {}).get(params[key], {}):
            slots = _slots(pipeline, Owner("param", index), {"state": held}, first_value)
            ours = (name for name in (REMAINDER.name, MASK.name) if f"own_{name}" not in slots)
            kept = {name: held[name] for name in ours if name in held}
            state[key] = {STEP.name: int(held.get(STEP.name, 1))} | kept | slots
    for index, group in enumerate(groups):
        owned = {k: v for k, v in group.items() if (index, k) in machine.traits.owned}
        shared |= _slots(pipeline, Owner("group", index), owned, first_value)
    others = {key: value for key, value in saved["state"].items() if key not in keys}
    held = {"state": others, ATTRIBUTES: {k: v for k, v in attributes.items() if k != "state"}}
    shared |= _slots(pipeline, SELF, held, first_value)
    header = {"samestep": saved["samestep"]} if "samestep" in saved else {}
    return {"state": state, "param_groups": groups, "shared_state": shared} | header


def _slots(
    pipeline: Pipeline, owner: Owner, held: Any, first_value: Callable[[Key], Any]
) -> dict[str, Tensor]:
    machine, table = pipeline.machine, pipeline.table
    given = StateLayout.of(machine.instance, objects.take(held, set()))
    misses = [_misses(layout, given) for layout in machine.layouts[owner]]
    phase = min(range(len(misses)), key=lambda n: (len(misses[n] - _OURS), len(misses[n])))
    if names := sorted({str(path[-1]) for path in misses[phase] - (_OURS & given.forms.keys())}):
        reason = f"is not {machine.ctor.kind.__name__}'s with these options and parameters"
        raise ValueError(f"The saved state {reason}: it differs in {names}.")
    values = {phase_key(owner): phase}
    keys = machine.slots_in(owner, machine.layouts[owner][phase]).values()
    values |= {key: given.leaves[key.path] for key in keys if key.path in given.leaves}
    slots = {}
    for key, name in table.names[owner].items():
        value = values[key] if key in values else first_value(key)
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        slots[name] = tensor.expand(key.kind.shape if isinstance(key.kind, TensorKind) else ())
    return slots


def _misses(layout: StateLayout, given: StateLayout) -> set[objects.Path]:
    """Where saved state differs from a layout. Few attributes are saved."""

    def loosely(side: StateLayout) -> dict[objects.Path, Any]:
        return {
            path: () if form is NUMBER else form.shape if type(form) is TensorKind else form
            for path, form in side.forms.items()
            if (path[:1] != (ATTRIBUTES,) or path[:2] in given.forms)
            and form is not None
            and type(side.leaves[path]) is not objects.Branch
        }

    return {path for path, _ in loosely(layout).items() ^ loosely(given).items()}
