"""Undoes what `torch.distributed.checkpoint` and `get_state_dict` do to nested state."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

from torch import Tensor

from samestep._errors import CheckpointError, DamagedCheckpoint, abbreviate, damaged
from samestep.checkpoint.convert.dcp_files import Unread, read_items
from samestep.utils.trees import map_tensors

_GROUPS, _STATE = "param_groups", "state"


def read_dcp(folder: Path, notes: list[str]) -> dict[str, Any]:
    """The state that was saved, as one process would have had it. Large tensors stay `Unread`."""
    content: dict[Any, Any] = {}
    try:
        for path, item in read_items(folder).items():
            key = ".".join(map(str, path))
            if isinstance(item, Unread):
                value = item if item.ndim else item.read()
            else:
                try:
                    value = item.load(key)
                except CheckpointError as error:
                    if isinstance(error, DamagedCheckpoint) or _GROUPS in key:
                        raise
                    notes.append(f"{key} was left out: {error}")
                    continue
            holder = content
            for part in path[:-1]:
                holder = holder.setdefault(part, {})
            holder[path[-1]] = value
        return dict(_restored(content, "", notes))
    except CheckpointError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(folder, f"holds malformed state ({type(error).__name__}: {error})") from error


def _restored(node: Any, where: str, notes: list[str]) -> Any:
    if type(node) is not dict or not node:
        return node
    if all(type(key) is int for key in node) and max(node) < 2 * len(node) + 64:
        places = range(max(node) + 1)  # a list, whose empty dicts were not saved
        return [_restored(node.get(place, {}), f"{where}{place}.", notes) for place in places]
    if any(str(key).startswith(f"{_GROUPS}.") for key in node):
        return _unflattened(node, where, notes)
    groups = node.get(_GROUPS)
    if type(groups) is dict and all(type(it) is dict and "params" in it for it in groups.values()):
        return _optimizer(node, where, notes)
    node = {key: _restored(item, f"{where}{key}.", notes) for key, item in node.items()}
    numbered = all(
        isinstance(key, str) and key.isdecimal() and str(int(key)) == key for key in node
    )
    if numbered and all(isinstance(item, int | float) for item in node.values()):
        notes.append(f"The keys of {where[:-1]} were saved as text, and became numbers again.")
        return {int(key): item for key, item in node.items()}  # as in MultiStepLR's milestones
    return node


def _optimizer(node: dict[Any, Any], where: str, notes: list[str]) -> dict[str, Any]:
    rest = {k: _restored(it, f"{where}{k}.", notes) for k, it in node.items() if k != _STATE}
    keys: dict[str, Any] = {}
    for group in rest[_GROUPS]:
        keys |= {str(key): key for key in group["params"]}  # positions were saved as text
        if all(isinstance(key, str) for key in group["params"]):
            group.pop("param_names", None)  # the keys are the model's names, without any wrapper's
    state = {
        keys.get(key, key): _restored(slots, f"{where}{_STATE}.{key}.", notes)
        for key, slots in node.get(_STATE, {}).items()
    }
    return rest | {_STATE: state}


def _unflattened(node: dict[str, Any], where: str, notes: list[str]) -> dict[str, Any]:
    """An optimizer from `flatten_optimizer_state_dict`, which has options for each parameter."""
    options: dict[str, dict[str, Any]] = {}
    for key in [key for key in node if key.startswith(f"{_GROUPS}.")]:
        name, _, option = key.removeprefix(f"{_GROUPS}.").rpartition(".")
        options.setdefault(name, {})[option] = _restored(node.pop(key), f"{where}{key}.", notes)
    state: dict[str, dict[str, Any]] = {}
    for key in [key for key in node if key.startswith(f"{_STATE}.")]:
        name, _, slot = key.removeprefix(f"{_STATE}.").rpartition(".")
        if name not in options:
            raise CheckpointError(
                f"{where}{key} is nested state, which flattening made ambiguous. Save it without "
                "`flatten_optimizer_state_dict`."
            )
        state.setdefault(name, {})[slot] = node.pop(key)
    runs = itertools.groupby(options, lambda name: map_tensors(Tensor.tolist, options[name]))
    groups = [options[names[0]] | {"params": names} for names in (list(it) for _, it in runs)]
    sizes = abbreviate(len(group["params"]) for group in groups)
    notes.append(
        f"{where[:-1] or 'The optimizer'} was saved flattened, without its groups. Neighbouring "
        f"parameters with equal options now form groups, of sizes {sizes}."
    )
    return _optimizer(node | {_STATE: state, _GROUPS: groups}, where, notes)
