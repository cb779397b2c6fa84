"""Reads the original's state dicts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.porting import objects
from samestep.porting.graph import SELF, Key, Owner, TensorKind
from samestep.porting.instances import NUMBER
from samestep.porting.layouts import COUNT, PHASE, Layout
from samestep.porting.pipeline import Pipeline
from samestep.state.slots import MASK, REMAINDER, STEP

_OURS = {COUNT, ("state", REMAINDER.name), ("state", MASK.name)}  # which ours save beside it


def translated(
    saved: Mapping[str, Any], pipeline: Pipeline, first_value: Callable[[Key], Any]
) -> dict[str, Any]:
    """The original's state dict, as its port would have saved it."""
    machine, groups = pipeline.machine, saved["param_groups"]
    if [len(it["params"]) for it in groups] != list(map(len, machine.instance.members)):
        return dict(saved)  # the engine has the words for that
    keys = {
        key: place
        for group, members in zip(groups, machine.instance.members, strict=True)
        for key, place in zip(group["params"], members, strict=True)
    }
    state = {}
    shared: dict[str, Tensor] = {}
    for key, place in keys.items():
        if held := saved["state"].get(key):
            slots = _slots(pipeline, Owner("param", place), {"state": held}, first_value)
            kept = {
                name: held[name]
                for name in (REMAINDER.name, MASK.name)
                if name in held and f"own_{name}" not in slots
            }
            state[key] = {STEP.name: int(held.get(STEP.name, 1))} | kept | slots
    for place, group in enumerate(groups):
        owned = {name: it for name, it in group.items() if (place, name) in machine.habits.owned}
        shared |= _slots(pipeline, Owner("group", place), owned, first_value)
    others = {key: it for key, it in saved["state"].items() if key not in keys}
    shared |= _slots(pipeline, SELF, {"state": others}, first_value)
    header = {"samestep": saved["samestep"]} if "samestep" in saved else {}
    return {"state": state, "param_groups": groups, "shared_state": shared} | header


def _slots(
    pipeline: Pipeline, owner: Owner, held: Any, first_value: Callable[[Key], Any]
) -> dict[str, Tensor]:
    machine, table = pipeline.machine, pipeline.table
    given = Layout.of(machine.instance, objects.take(held, set()))
    misses = [_misses(it, given) for it in machine.layouts[owner]]
    phase = min(range(len(misses)), key=lambda it: (len(misses[it] - _OURS), len(misses[it])))
    if names := sorted({str(path[-1]) for path in misses[phase] - (_OURS & given.forms.keys())}):
        kind = machine.recipe.kind.__name__
        raise ValueError(
            f"This is not {kind}'s state with these options and parameters: it differs in {names}."
        )
    values = {Key(owner, PHASE, int): phase}
    values |= {
        key: given.leaves[key.path]
        for key in machine.slots_in(owner, machine.layouts[owner][phase]).values()
        if key.path in given.leaves
    }
    slots = {}
    for key, name in table.names[owner].items():
        value = values[key] if key in values else first_value(key)
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        slots[name] = tensor.expand(key.kind.shape if isinstance(key.kind, TensorKind) else ())
    return slots


def _misses(layout: Layout, given: Layout) -> set[objects.Path]:
    """Where saved state differs from a layout. Attributes are never saved."""

    def loosely(it: Layout) -> dict[objects.Path, Any]:
        return {
            path: () if form is NUMBER else form.shape if type(form) is TensorKind else form
            for path, form in it.forms.items()
            if path[:1] != ("attributes",)
            and form is not None
            and type(it.leaves[path]) is not objects.Branch
        }

    return {path for path, _ in loosely(layout).items() ^ loosely(given).items()}
