"""`state_dict` and `load_state_dict`: exact, in place, and in the form that torch.optim uses."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep.engine.admission import check_group
from samestep.engine.validation import require_number
from samestep.state.names import plain_name
from samestep.state.parts import MAX_COUNT, torch_counter
from samestep.state.slots import MASK, REMAINDER, STEP, Slot

if TYPE_CHECKING:
    from samestep.engine.optimizer import Optimizer

# Keys of a saved group that say which parameters it has, or how torch would run it.
NOT_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


def export(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    """Finish what torch's `state_dict` packed, so that torch's optimizers can load it too."""
    backend, updates = optimizer._backend, optimizer._shared_state["updates"]
    if not backend.capabilities.numbers:
        return packed
    for index, state in packed["state"].items():
        counter = torch_counter(int(backend.to_host(state[STEP.name])))
        packed["state"][index] = {**state, STEP.name: counter}
    packed["samestep"] = {
        "optimizer": _lineage(optimizer)[-1],
        "updates": int(backend.to_host(updates)),
    }
    return packed


@dataclass
class Restoration:
    """A saved state that has been checked against an optimizer, and so cannot fail to load."""

    optimizer: Optimizer
    options: list[dict[str, Any]]
    states: list[tuple[Tensor, dict[str, Tensor]]]
    updates: int

    def apply(self) -> None:
        """Fill the optimizer's existing tensors."""
        optimizer = self.optimizer
        for group, options in zip(optimizer.param_groups, self.options, strict=True):
            group.update(options)
        for param, saved in self.states:
            if MASK.name in saved:
                optimizer._masked.add(param)
        optimizer._rates.show(optimizer.param_groups, self.updates)
        optimizer.preinitialize()
        backend = optimizer._backend
        with backend.initializing():
            for param, saved in self.states:
                for name, slot in optimizer._slots[param].items():
                    value = saved[name] if name in saved else backend.allocate(slot, param)
                    backend.assign(optimizer.state[param][name], value)
            backend.assign(optimizer._shared_state["updates"], torch.tensor(self.updates))


def check(
    optimizer: Optimizer, saved: Mapping[str, Any], labels: Sequence[str] = ()
) -> Restoration:
    """Match `saved` to the optimizer's parameters, or raise a `ValueError`. Changes nothing.

    `labels` are what errors call the parameters, where the optimizer has no names for them.
    """
    if not {"state", "param_groups"} <= set(saved):
        raise ValueError(
            f"An optimizer's state has the keys 'state' and 'param_groups', not {list(saved)[:6]}."
        )
    header = saved.get("samestep", {})
    _check_kind(optimizer, header.get("optimizer"), saved["param_groups"])
    options, states, given = [], [], iter(labels)
    for index, group in enumerate(optimizer.param_groups):
        saved_group, keys = _match_group(optimizer, index, saved["param_groups"])
        options.append({k: copy.copy(v) for k, v in saved_group.items() if k not in NOT_OPTIONS})
        _check_options(optimizer, group | options[-1])
        names = list(itertools.islice(given, len(keys))) or group.get("param_names")
        names = names or [f"parameter {key}" for key in keys]
        for param, name, key in zip(group["params"], names, keys, strict=True):
            if param.is_floating_point():
                slots = optimizer._slots_of(param, group | options[-1]) | {MASK.name: MASK}
                states.append(
                    (param, _check_state(name, param, slots, saved["state"].get(key, {})))
                )
    steps = [int(state[STEP.name]) for _, state in states if STEP.name in state]
    return Restoration(optimizer, options, states, header.get("updates", max(steps, default=0)))


def _check_options(optimizer: Optimizer, group: dict[str, Any]) -> None:
    if "lr" in group:  # a scheduler may have taken it to 0, which a constructor would refuse
        require_number("lr", group["lr"], at_least=0)
        group = group | {"lr": 1.0}
    check_group(optimizer, group)


def _lineage(optimizer: Optimizer) -> list[str]:
    """Its class and ancestors, up to the one with the rule. They all have one algorithm's state."""
    mro = type(optimizer).__mro__
    algorithm = next(kind for kind in mro if "rule" in vars(kind) or "rule_for" in vars(kind))
    return [kind.__name__ for kind in mro[: mro.index(algorithm) + 1]]


def _check_kind(optimizer: Optimizer, saved_by: str | None, groups: list[dict[str, Any]]) -> None:
    ours = type(optimizer).__name__
    if saved_by is not None:
        if saved_by not in _lineage(optimizer):
            raise ValueError(f"This is the state of {saved_by}, which {ours} cannot continue.")
        return
    for group in groups:
        if missing := set(optimizer.defaults) - set(group) - set(optimizer._beyond_torch):
            raise ValueError(
                f"This is another optimizer's state: it lacks {ours}'s {sorted(missing)}."
            )


def _match_group(
    optimizer: Optimizer, index: int, saved_groups: list[dict[str, Any]]
) -> tuple[dict[str, Any], list[Any]]:
    """The saved group for one of ours, and the key of each of our parameters' state."""
    group = optimizer.param_groups[index]
    if len(saved_groups) != len(optimizer.param_groups):
        raise ValueError(
            f"The state has {len(saved_groups)} parameter groups, "
            f"but the optimizer has {len(optimizer.param_groups)}."
        )
    if "param_names" in group and all("param_names" in saved for saved in saved_groups):
        names = [plain_name(name) for name in group["param_names"]]
        candidates = [
            (saved, dict(zip(map(plain_name, saved["param_names"]), saved["params"], strict=True)))
            for saved in [saved_groups[index], *saved_groups]
        ]
        if len(set(names)) == len(names):  # two models' names may collide
            for saved, keys in candidates:
                if set(keys) == set(names):
                    return saved, [keys[name] for name in names]
            theirs = set(candidates[0][1])
            raise ValueError(
                f"Group {index} does not match the state: {sorted(set(names) - theirs)[:8]} are "
                f"only in the optimizer, and {sorted(theirs - set(names))[:8]} only in the state."
            )
    saved = saved_groups[index]
    if len(saved["params"]) != len(group["params"]):
        raise ValueError(
            f"Group {index} has {len(saved['params'])} parameters in the state, "
            f"but {len(group['params'])} in the optimizer."
        )
    return saved, list(saved["params"])


def _check_state(
    name: str, param: Tensor, slots: Mapping[str, Slot], saved: Mapping[str, Any]
) -> dict[str, Tensor]:
    if odd := [key for key, value in saved.items() if not isinstance(value, Tensor | Real | None)]:
        raise ValueError(f"In the state of {name}, {odd} are no tensors.")
    if (step := saved.get(STEP.name)) is not None:
        require_number(f"The step of {name}", step, at_least=0, at_most=MAX_COUNT)
    state = {
        key: value if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float64)
        for key, value in saved.items()
        if value is not None
    }
    if REMAINDER.name not in slots:  # the weights have since been widened
        state.pop(REMAINDER.name, None)
    if unknown := set(state) - set(slots):
        raise ValueError(f"The state of {name} has {sorted(unknown)}, which this optimizer lacks.")
    if not state:  # torch makes state at the first step
        return state
    stepped = int(state.setdefault(STEP.name, torch.tensor(1))) > 0  # torch's SGD keeps no count
    state[STEP.name] = state[STEP.name].reshape(()).to(STEP.dtype)
    if stepped and (missing := set(slots) - set(state) - {REMAINDER.name, MASK.name}):
        raise ValueError(f"The state of {name} lacks {sorted(missing)}.")
    for key, value in state.items():
        shape = tuple(param.shape) if slots[key].shape is None else slots[key].shape
        if tuple(value.shape) != shape:
            raise ValueError(f"{key} of {name} has shape {tuple(value.shape)}, not {shape}.")
    return state
