"""A port's parameter groups: how they begin, and the options in them that the original sets."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from samestep.engine.config import reads_without_sync
from samestep.engine.optimizer import Optimizer
from samestep.engine.rules.schedules import ParamGroup
from samestep.porting.capture.instances import ConstructorArgs
from samestep.porting.capture.layouts import phase_key
from samestep.porting.capture.machine import Machine
from samestep.porting.ir.graph import Key, Owner, TensorKind
from samestep.porting.lowering.pipeline import Pipeline
from samestep.porting.lowering.program import Program
from samestep.porting.tracing import objects
from samestep.porting.tracing.numbers import is_followed
from samestep.porting.tracing.refusal import Refusal
from samestep.porting.tracing.tensors import Traced


def first_groups(machine: Machine) -> tuple[list[ParamGroup], ParamGroup]:
    """The groups and defaults that the constructor made, as the port is to have them."""
    recipe, defaults = (
        machine.recipe,
        machine.unshared(plain_options(machine.instance.original.defaults)),
    )
    groups = [
        plain_options(group) | {"params": [recipe.params[place] for place in members]}
        for group, members in zip(machine.first_groups, machine.instance.members, strict=True)
    ]
    rate = add_names_and_schedules(recipe, groups)
    return groups, defaults | ({"lr": rate} if callable(rate) else {})


def add_names_and_schedules(recipe: ConstructorArgs, groups: list[ParamGroup]) -> Any:
    """Put into `groups` what the user gave and the original could not take. Gives the rate."""
    given = [it.holder for it in _held((recipe.args, recipe.kwargs)) if type(it) is objects.Branch]
    pairs = (it for it in given if type(it) is tuple and len(it) == 2)
    names = {it: name for name, it in pairs if isinstance(name, str) and isinstance(it, Tensor)}
    bound = inspect.signature(recipe.kind).bind_partial(*recipe.args, **recipe.kwargs)
    rate = recipe.kwargs.get("lr", bound.arguments.get("lr"))
    rates = {
        param: group["lr"]
        for group in given
        if type(group) is dict and {"lr", "params"} <= group.keys()
        for param in _held(group["params"])
        if isinstance(param, Tensor)
    }
    for group in groups:
        params = group["params"]
        if callable(own_rate := rates.get(params[0], rate) if params else rate):
            group["lr"] = own_rate
        if names and all(param in names for param in params):
            group["param_names"] = [names[param] for param in params]
    return rate


def plain_options(group: ParamGroup) -> ParamGroup:
    """Those that have values, unlike what a recording makes. A rate of None is left out."""
    return {
        name: value
        for name, value in group.items()
        if name != "params" and (name != "lr" or value is not None)
        if not any(is_followed(it) or type(it) is Traced for it in _held(value))
    }


def _held(value: Any) -> list[Any]:
    return [it for _, it in objects.walk(objects.take(value, set()), {})]


class OwnedOptions:
    """The options that the original sets itself. They are slots, and the groups show a copy."""

    _are_current = False

    def __init__(self) -> None:
        self._shown: dict[tuple[int, str], Any] = {}

    def show(self, optimizer: Optimizer, pipeline: Pipeline, readable: bool) -> None:
        """Bring the copies up to date if the slots are `readable`, and note what they are."""
        groups = optimizer.param_groups
        owned = [it for it in pipeline.machine.habits.owned if it[0] < len(groups)]
        for place in {place for place, _ in owned} if readable else ():
            groups[place].update(_values(optimizer, pipeline, Owner("group", place)))
        self._shown = {(place, name): groups[place].get(name) for place, name in owned}
        self._are_current = readable

    def edited(self, groups: list[ParamGroup]) -> set[tuple[int, str]]:
        """Those that the user has set since they were shown."""
        shown = ((*key, value) for key, value in self._shown.items() if key[0] < len(groups))
        return {(n, name) for n, name, value in shown if groups[n].get(name) is not value}

    def take(self, optimizer: Optimizer, pipeline: Pipeline, program: Program) -> None:
        """Put into the slots whatever the user has set since."""
        backend, machine = optimizer.step_config.backend, pipeline.machine
        for place, name in machine.habits.owned:
            if place >= len(optimizer.param_groups):
                continue
            value = optimizer.param_groups[place].get(name)
            if (place, name) not in self._shown:
                self._shown[place, name] = plain_options(machine.first_groups[place]).get(name)
            shown = self._shown[place, name]
            if value is shown or (type(value) is not float and value == shown):
                continue
            if not program.depends_on(Owner("group", place), (name,)):  # it only reports it
                self._shown[place, name] = value
                continue
            names = pipeline.table.names[Owner("group", place)]
            slots = [slot for key, slot in names.items() if key.path == (name,)]
            current = (
                self._are_current
                or reads_without_sync(backend)
                or optimizer.state_store.updates == 0
            )
            if len(slots) != 1 or not objects.is_plain_number(value) or not current:
                reason = f'sets `group["{name}"]` itself, and something else has set it too.'
                raise Refusal("python-state", reason, f"Leave `{name}` to the optimizer.")
            with backend.initializing():
                slot = optimizer.state_store.shared[slots[0]]
                backend.assign(slot, torch.tensor(value, dtype=torch.float64))
            self._shown[place, name] = value


def _values(optimizer: Optimizer, pipeline: Pipeline, owner: Owner) -> ParamGroup:
    """The numbers and flags that the original would have set in a group by now."""
    machine, names = pipeline.machine, pipeline.table.names[owner]

    def read(key: Key) -> Any:
        slot = optimizer.state_store.shared[names[key]]
        return key.kind(optimizer.step_config.backend.to_host(slot).item())

    phase = phase_key(owner)
    layout = machine.layouts[owner][read(phase) if phase in names else 0]
    slots, values = machine.slots_in(owner, layout), {}
    for name, value in layout.tree.children.items():
        if (key := slots.get((name,))) is not None and not isinstance(key.kind, TensorKind):
            values[name] = read(key)
        elif key is None and isinstance(value, bool | int | float | str):
            values[name] = value
    return values
