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
from samestep.porting.tracing.refusal import Refusal
from samestep.porting.tracing.tensors import is_traced


def first_groups(machine: Machine) -> tuple[list[ParamGroup], ParamGroup]:
    """The groups and defaults that the constructor made, as the port is to have them."""
    ctor = machine.ctor
    defaults = machine.unshared(plain_options(machine.instance.original.defaults))
    groups = [
        plain_options(group) | {"params": [ctor.params[index] for index in members]}
        for group, members in zip(machine.first_groups, machine.instance.members, strict=True)
    ]
    lr = add_names_and_schedules(ctor, groups)
    return groups, defaults | ({"lr": lr} if callable(lr) else {})


def add_names_and_schedules(ctor: ConstructorArgs, groups: list[ParamGroup]) -> Any:
    """Put into `groups` what the user gave and the original could not take. Returns `lr`."""
    held = objects.flattened((ctor.args, ctor.kwargs))
    given = [branch.holder for branch in held if type(branch) is objects.Branch]
    pairs = (pair for pair in given if type(pair) is tuple and len(pair) == 2)
    names = {p: name for name, p in pairs if isinstance(name, str) and isinstance(p, Tensor)}
    bound = inspect.signature(ctor.kind).bind_partial(*ctor.args, **ctor.kwargs)
    lr = ctor.kwargs.get("lr", bound.arguments.get("lr"))
    lrs = {
        param: group["lr"]
        for group in given
        if type(group) is dict and {"lr", "params"} <= group.keys()
        for param in objects.flattened(group["params"])
        if isinstance(param, Tensor)
    }
    for group in groups:
        params = group["params"]
        if callable(own_lr := lrs.get(params[0], lr) if params else lr):
            group["lr"] = own_lr
        if names and all(param in names for param in params):
            group["param_names"] = [names[param] for param in params]
    return lr


def plain_options(group: ParamGroup) -> ParamGroup:
    """The options that have values, unlike traced ones. An `lr` of None is left out."""
    return {
        name: value
        for name, value in group.items()
        if name != "params" and (name != "lr" or value is not None)
        if not any(map(is_traced, objects.flattened(value)))
    }


class OwnedOptions:
    """The options that the original sets itself. They are slots, and the groups show a copy."""

    _are_current = False

    def __init__(self) -> None:
        self._shown: dict[tuple[int, str], Any] = {}

    def show(self, optimizer: Optimizer, pipeline: Pipeline, readable: bool) -> None:
        """Bring the copies up to date if the slots are `readable`, and remember them."""
        groups = optimizer.param_groups
        owned = [key for key in pipeline.machine.traits.owned if key[0] < len(groups)]
        for index in {index for index, _ in owned} if readable else ():
            groups[index].update(_values(optimizer, pipeline, Owner("group", index)))
        self._shown = {(index, name): groups[index].get(name) for index, name in owned}
        self._are_current = readable

    def edited(self, groups: list[ParamGroup]) -> set[tuple[int, str]]:
        """The options that the user has set since they were shown."""
        shown = ((*key, value) for key, value in self._shown.items() if key[0] < len(groups))
        return {(n, name) for n, name, value in shown if groups[n].get(name) is not value}

    def take(self, optimizer: Optimizer, pipeline: Pipeline, program: Program) -> None:
        """Put into the slots whatever the user has set since."""
        backend, machine = optimizer.step_config.backend, pipeline.machine
        for index, name in machine.traits.owned:
            if index >= len(optimizer.param_groups):
                continue
            value = optimizer.param_groups[index].get(name)
            if (index, name) not in self._shown:
                self._shown[index, name] = plain_options(machine.first_groups[index]).get(name)
            shown = self._shown[index, name]
            if value is shown or (type(value) is not float and value == shown):
                continue
            if not program.depends_on(Owner("group", index), (name,)):  # a mere report
                self._shown[index, name] = value
                continue
            names = pipeline.table.names[Owner("group", index)]
            slots = [slot for key, slot in names.items() if key.path == (name,)]
            current = self._are_current or reads_without_sync(backend)
            current = current or optimizer.state_store.updates == 0
            if len(slots) != 1 or not objects.is_plain_number(value) or not current:
                reason = f'sets `group["{name}"]` itself, and something else has set it too.'
                raise Refusal("python-state", reason, f"Leave `{name}` to the optimizer.")
            with backend.initializing():
                slot = optimizer.state_store.shared[slots[0]]
                backend.assign(slot, torch.tensor(value, dtype=torch.float64))
            self._shown[index, name] = value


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
