"""Names and declares the slots that hold a machine's state."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from samestep.porting.capture.layouts import COUNT, PHASE, phase_key
from samestep.porting.capture.machine import Machine, zero
from samestep.porting.ir.graph import SELF, Key, Node, Owner, TensorKind, constant_in
from samestep.state.slots import MASK, REMAINDER, STEP


def step_key(owner: Owner) -> Key:
    """The key of the engine's count of a parameter's steps."""
    return Key(owner, ("steps",), TensorKind((), STEP.dtype or torch.int32))


class SlotTable:
    """Where each of a machine's values is kept.

    Attributes:
        names: each owner's slots. A parameter's go by their names in the original's state.
        derived: the values that need no slot, as they follow from the engine's count.
        initial: the first value of each slot, from the weights if it depends on them.
    """

    def __init__(self, machine: Machine) -> None:
        self.names: dict[Owner, dict[Key, str]] = {}
        self.derived: dict[Key, Node] = {}
        self.initial: dict[Key, Node] = {}
        self.machine, graph = machine, machine.graph
        for owner, layouts in machine.layouts.items():
            slots = [machine.slots_in(owner, layout) for layout in layouts]
            keys = {key: None for held in slots for key in held.values()}
            if len(layouts) > 1 or owner == SELF:  # which also marks a state dict as a port's
                keys[phase_key(owner)] = None
            taken = {STEP.name, REMAINDER.name, MASK.name}
            self.names[owner] = {}
            for key in keys:
                if slots[0].get(key.path) == key:
                    self.initial[key] = machine.node_of(layouts[0].leaves[key.path])
                else:
                    self.initial[key] = zero(graph, key)
                if self._follows_count(key):
                    self.derived[key] = self.from_count(key)
                    continue
                name = _name(key)
                while name in taken:
                    name = f"own_{name}"
                taken.add(name)
                self.names[owner][key] = name

    def from_count(self, key: Key) -> Node:
        """A phase or a count, computed from the engine's count of steps."""
        graph = self.machine.graph
        steps = graph.item(graph.leaf(step_key(key.owner)))
        if key.path == PHASE:
            return graph.number("min", steps, 1)
        if isinstance(key.kind, TensorKind):
            return graph.fill(steps, key.kind)
        return graph.number("float", steps) if key.kind is float else steps

    def _follows_count(self, key: Key) -> bool:
        traits, (level, index) = self.machine.traits, key.owner
        if level != "param" or key.path not in (PHASE, COUNT):
            return False
        if key.path == PHASE:
            return index not in traits.irregular
        return index not in traits.miscounting and constant_in(self.initial[key]) == 0

    def values_of(self, owner: Owner, phase: int, leaves: Mapping[Any, Any]) -> dict[Key, Any]:
        """An owner's slots, derived ones too, from the original's `leaves` in `phase`."""
        machine = self.machine
        held = machine.slots_in(owner, machine.layouts[owner][phase])
        return {key: leaves[path] for path, key in held.items()} | {phase_key(owner): phase}


def _name(key: Key) -> str:
    (level, index), path = key.owner, key.path
    parts = path[1:] if level != "group" and len(path) > 1 else path
    prefix = {"param": [], "group": [f"group{index}"], "self": ["self"]}[level]
    name = re.sub(r"\W+", "_", "_".join(map(str, (*prefix, *parts))))
    return name if name.isidentifier() else f"state_{name}"
