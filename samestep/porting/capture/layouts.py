"""State layouts: the form in which the optimizer, a group or a parameter holds its state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from samestep.porting.capture.instances import Instance
from samestep.porting.ir.graph import Key, Owner, TensorKind
from samestep.porting.tracing import objects
from samestep.porting.tracing.refusal import Refusal
from samestep.porting.tracing.tensors import Traced

WEIGHT, GRAD, PHASE, COUNT = ("weight",), ("grad",), ("phase",), ("state", "step")
LR, COMMON_COUNT = ("option", "lr"), ("common count",)
RAISES = "raises"  # with the number of an error, the path of a flag that is 1 if a call raises it
Location = tuple[Owner, objects.Path]  # where a value is held
_MOST_LAYOUTS = 16


def phase_key(owner: Owner) -> Key:
    """The key of the slot that says which of its layouts `owner` is in."""
    return Key(owner, PHASE, int)


class StateLayout(NamedTuple):
    """What one owner holds.

    Attributes:
        forms: its `leaves`, without any value that a slot could hold.
        aliases: for a tensor that is the very same as an earlier one, that one's location.
    """

    tree: Any
    leaves: dict[objects.Path, Any]
    forms: dict[objects.Path, Any]
    aliases: dict[objects.Path, Location]

    @classmethod
    def of(cls, instance: Instance, tree: Any) -> StateLayout:
        leaves = dict(objects.walk(tree, instance.names))
        if instance.has_tables:  # or each item that is filled would make another layout
            empty = (path for path, leaf in leaves.items() if leaf is None)
            leaves |= {path: math.nan for path in empty if type(path[-1]) is int}
        forms = {path: instance.form(leaf) for path, leaf in leaves.items()}
        return cls(tree, leaves, forms, {})

    def matches(self, other: StateLayout) -> bool:
        return self.forms == other.forms and self.aliases == other.aliases

    def tensors(self) -> dict[objects.Path, Any]:
        return {k: self.leaves[k] for k, form in self.forms.items() if type(form) is TensorKind}


def layouts_of(instance: Instance, trees: Mapping[Owner, Any]) -> dict[Owner, StateLayout]:
    """Each owner's layout, from what `Instance.take` gave."""
    layouts = {owner: StateLayout.of(instance, tree) for owner, tree in trees.items()}
    first: dict[Any, Location] = {
        _address(param): (Owner("param", n), WEIGHT) for n, param in enumerate(instance.params)
    }
    for owner, layout in layouts.items():
        for path, tensor in layout.tensors().items():
            location = first.setdefault(_address(tensor), (owner, path))
            if location != (owner, path) and tensor.numel():
                layout.aliases[path] = location
    return layouts


def _address(tensor: Any) -> Any:
    if type(tensor) is Traced:
        return id(tensor.memory), tensor.views
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def overlapping(instance: Instance, layouts: Mapping[Owner, StateLayout]) -> set[Location]:
    """The locations of recorded tensors that are different views of one storage."""
    params: Any = instance.params
    first = {id(p.memory): (Owner("param", n), WEIGHT) for n, p in enumerate(params)}
    found: set[Location] = set()
    for owner, layout in layouts.items():
        for path, tensor in layout.tensors().items():
            if type(tensor) is Traced and path not in layout.aliases:
                other = first.setdefault(id(tensor.memory), (owner, path))
                found.update((other, (owner, path)) if other != (owner, path) else ())
    return found


def require_bounded(layouts: list[StateLayout], new: StateLayout) -> None:
    """Refuse a further layout, if that shows state which no slots could hold."""
    if len(layouts) >= _MOST_LAYOUTS:
        last = layouts[-1].forms
        path = next((k for k, form in new.forms.items() if last.get(k) != form), ("state",))
        name = next((key for key in reversed(path) if isinstance(key, str)), "state")
        reason = f"keeps what no slot can hold: `{name}` grows or changes its form in every step."
        raise Refusal("late-state", reason, "Keep it in tensors of a fixed size.")
