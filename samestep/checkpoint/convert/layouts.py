"""Sorts a nested dict, however people lay one out, into models, optimizers and other parts.

No value is overwritten here, and whatever is chosen or dropped gets a note.
"""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from samestep._errors import CheckpointError, abbreviate, every
from samestep.checkpoint.convert.dcp_files import Unread
from samestep.checkpoint.convert.hdf5_files import Unreadable
from samestep.checkpoint.convert.optimizer_state import SavedOptimizer
from samestep.checkpoint.convert.torch_files import Unordered
from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.checkpoint.format.values import StateEncoder
from samestep.utils.param_names import plain_names
from samestep.utils.trees import leaves

# Keys that mean the main one, where a file holds several.
_MAIN: dict[str, tuple[str, ...]] = {
    "model": ("model", "state_dict", "model_state_dict", "model_state", "module", "net"),
    "optimizer": ("optimizer", "optimizer_state_dict", "optimizer_state", "optim", "opt"),
}
# Lightning's weight averaging writes the average as "state_dict", and resumes from this.
_MAIN["model"] = ("current_model_state", *_MAIN["model"])
_LIGHTNING_LISTS = {"optimizer_states": "optimizer", "lr_schedulers": "scheduler"}
_NOT_A_MODULE = re.compile("scaler|rng|random|custom_checkpoint")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])|^ema|EMA|Ema")
_MAX_DEPTH = 16
_KEYWORDS = ("model", "optimizer", "backend", "path")  # of `ss.load`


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
        optimizer = SavedOptimizer(name, entries.pop(key), notes)
        parts[name] = optimizer.part(own_names.get(key), weights, steps, from_vendor)
    for name, part in parts.items():
        _require_readable(part.state, name)
    return parts | _others(entries, set(parts), notes)


class FileLayout:
    """A file's content as one level of entries. Any that held a model deeper down are unnested.

    Attributes:
        entries: every value, under a key that can name a part.
        modules: the key of each model, by its part's name. The main one is called "model".
        optimizers: the same for optimizers.
    """

    def __init__(self, content: Any, notes: list[str]) -> None:
        if isinstance(content, list | tuple):
            content = {f"item_{index}": item for index, item in enumerate(content)}
        if not isinstance(content, Mapping):
            raise CheckpointError(f"The file holds a {type(content).__name__}, not a dict.")
        self.entries: dict[str, Any] = {}
        self._paths: dict[str, str] = {}  # where in the file each entry was
        self._notes = notes
        if _is_packed(content):
            self._add("optimizer", content)
        elif _is_module("", content):
            self._add("model", content)
        else:
            self._open(content)
        self._taken = set(self.entries)
        items = self.entries.items()
        self.modules = self._named("model", [k for k, v in items if _is_module(k, v)])
        self.optimizers = self._named("optimizer", [k for k, v in items if _is_packed(v)])

    def _add(self, key: str, value: Any, path: str = "") -> None:
        wanted = re.sub(r"\W", "_", key)
        name = unused(wanted, self.entries)
        if name != wanted:
            self._notes.append(f"Two values would be called {wanted}, so {path} became {name}.")
        self.entries[name], self._paths[name] = value, path or key

    def _open(self, content: Mapping[Any, Any], above: str = "", prefix: str = "") -> None:
        """Add what `content` holds. `above` is its path in the file."""
        members = list(_members(content))
        if flat := _flat_weights(members):
            members = [(key, value) for key, value in members if key not in flat]
            self._add(prefix + "model", flat, f"{above}{abbreviate(flat, 2)}")
        holders = [] if flat or above.count("/") > _MAX_DEPTH else _holders(members)
        for key, value in members:
            if key in holders:
                continue
            if key in _MAIN["model"] and (others := _beside_weights(value)):
                self._notes.append(f"Moved out of {above}{key}, as not weights: {every(others)}.")
                for name in others:
                    self._add(f"{prefix}{key}_{name}", value[name], f"{above}{key}/{name}")
                value = {name: item for name, item in value.items() if name not in others}
            self._add(prefix + key, value, above + key)
        for key, value in members:
            if key in holders:
                self._open(value, f"{above}{key}/", prefix + f"{key}_" * (len(holders) > 1))

    def _named(self, main: str, keys: list[str]) -> dict[str, str]:
        chosen = self._choose(main, keys)
        others = [key for key in keys if key != chosen]
        names = {key: self._keyword(key) for key in others}
        if chosen is None and keys:
            self._notes.append(
                f"{'Any of ' * (len(keys) > 1)}{every(keys)} could be the {main}, so each keeps "
                f"its key. Load them as {names[keys[0]]}=... and so on."
            )
        elif chosen is not None and (others or self._paths[chosen] != main):
            rest = f" Kept beside it: {every(names.values())}." if others else ""
            self._notes.append(f"The {main} is what the source calls {self._paths[chosen]}.{rest}")
        return {names.get(key, main): key for key in keys}

    def _choose(self, main: str, keys: list[str]) -> str | None:
        """The usual key, or the only one. An average is the model only if nothing else can be."""
        rest = [v for k, v in self.entries.items() if k not in keys and not _is_packed(v)]
        if main == "model" and (len(keys) > 1 or any(map(_has_weights, rest))):
            real = [key for key in keys if not _AVERAGE.search(self._paths[key])]
        else:
            real = keys
        usual = next((key for key in _MAIN[main] if key in real), None)
        return usual or (real[0] if len(real) == len(keys) == 1 else None)

    def _keyword(self, key: str) -> str:
        """`key`, unless `ss.load` means something else by it."""
        if key not in _KEYWORDS:
            return key
        self._taken.add(name := unused(key, self._taken))
        self._notes.append(f"{self._paths[key]} became {name}.")
        return name


def unused(name: str, taken: Container[str]) -> str:
    """`name`, with as many underscores as keep it out of `taken`."""
    while name in taken:
        name += "_"
    return name


def _members(content: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if key in _LIGHTNING_LISTS and isinstance(value, list):
            for index, item in enumerate(value):
                yield _LIGHTNING_LISTS[key] + (f"_{index}" if index else ""), item
        else:
            yield str(key), value


def _flat_weights(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """The model, where its weights lie among the other entries and under no key of their own."""
    if any(key in _MAIN["model"] and _has_weights(value) for key, value in members):
        return {}
    tensors = {key: value for key, value in members if _is_entry(key, value)}
    nested = {name for _, value in members if isinstance(value, Mapping) for name in value}
    named = {key for key in tensors if "." in key or key in ("weight", "bias") or key in nested}
    matrices = {k for k, v in tensors.items() if _has_weights(v) and not _NOT_A_MODULE.search(k)}
    if not named & matrices:
        return {}
    return {key: value for key, value in tensors.items() if key in named or key in matrices}


def _holders(members: list[tuple[str, Any]]) -> list[str]:
    """The entries to open, since the model is in one of them."""
    found = [key for key, value in members if _holds_state(value)]
    modules = [key for key, value in members if _is_module(key, value) or _is_mixed(key, value)]
    if any(not _AVERAGE.search(key) for key in modules):
        return []
    real = [key for key in found if not _AVERAGE.search(key)]
    return real or ([] if modules else found)


def _holds_state(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, Mapping) or _is_packed(value) or depth > _MAX_DEPTH:
        return False
    return any(
        _is_packed(item)
        or _is_module(key, item)
        or (key in _MAIN["model"] and _has_weights(item))
        or (key in (*_MAIN["model"], "state") and _holds_state(item, depth + 1))
        for key, item in _members(value)
    ) and not _is_module("", value)


def _is_packed(value: Any) -> bool:
    return isinstance(value, Mapping) and {"state", "param_groups"} <= value.keys()


def _is_entry(name: Any, value: Any) -> bool:
    """Whether a module's `state_dict` could hold this."""
    return isinstance(name, str) and (
        isinstance(value, Tensor | Unreadable) or "_extra_state" in name
    )


def _is_module(key: str, value: Any) -> bool:
    if not (isinstance(value, Mapping) and value) or _NOT_A_MODULE.search(key):
        return False
    return all(_is_entry(name, item) for name, item in value.items())


def _is_mixed(key: str, value: Any) -> bool:
    return key in _MAIN["model"] and bool(_beside_weights(value))


def _beside_weights(value: Any) -> list[Any]:
    """The keys in a dict of weights whose values are not weights, such as a version."""
    if not isinstance(value, Mapping) or _is_packed(value):
        return []
    if not any(isinstance(item, Tensor) and _has_weights(item) for item in value.values()):
        return []
    return [name for name, item in value.items() if not _is_entry(name, item)]


def _has_weights(value: Any) -> bool:
    tensors = (leaf for _, leaf in leaves(value, _MAX_DEPTH) if isinstance(leaf, Tensor))
    return any(tensor.is_floating_point() and tensor.ndim > 0 for tensor in tensors)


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
    cls = Unordered if isinstance(state, Unordered) else dict
    return SavedObject("module", None, cls(zip(names, map(once, state.values()), strict=True)))


def _require_readable(state: Any, name: str) -> None:
    for path, leaf in leaves(state):
        if isinstance(leaf, Unreadable):
            raise CheckpointError(
                f"{'/'.join(map(str, (name, *path)))} is a {leaf.kind}, which only cerebras-pytorch"
                " can rebuild. Load the file with it, clone each tensor, and save it again."
            )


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
    """Paths and classes become their names. A dict loses only the values that cannot be saved."""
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
