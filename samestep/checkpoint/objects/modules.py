"""Saves and loads an `nn.Module`."""

from __future__ import annotations

import copy
import itertools
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from samestep._errors import CheckpointError, abbreviate
from samestep.backends.base import Backend
from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.checkpoint.format.tensor_files import bytes_of
from samestep.checkpoint.objects.base import Checkpointable, Loading, differences, owned
from samestep.state import pieces
from samestep.utils.param_names import RECOMPUTED, plain_name, plain_names

# FSDP2's load hooks only reshard, and those of activation checkpointing only rename.
_HARMLESS_HOOKS = (
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed._composable.fsdp.",
    "torch.distributed.algorithms._checkpoint.",
)


class ModuleState(Checkpointable):
    """A module's `state_dict()`, with keys stripped of wrappers' prefixes."""

    kinds = ("module",)

    def weights(self) -> Iterable[Tensor]:
        return itertools.chain(self.target.parameters(), self.target.buffers())

    def capture(self) -> SavedObject:
        return SavedObject("module", type(self.target).__name__, self._live_state()[1])

    def check(self, part: SavedObject, backend: Backend) -> Loading:
        (keys, live), module = self._live_state(), self.target
        tensors = {name: value for name, value in live.items() if isinstance(value, Tensor)}
        saved = self._without_obsolete(dict(part.state), live)
        # Trainer, for one, saves a tied weight under only one of its names.
        values = {tensor: saved[name] for name, tensor in tensors.items() if name in saved}
        saved = {name: values[t] for name, t in tensors.items() if t in values} | saved
        reshaped = self._check_tensors(tensors, saved)
        own = set(map(id, self.weights()))
        plain = not any(map(_has_custom_loading, module.modules()))
        lacks = any(isinstance(live[name], nn.Parameter) for name in live.keys() - saved.keys())
        if plain and lacks and self.unmatched is None:  # torch's own layers make up only buffers
            self.mismatch(differences(live, saved, "model"))
        if reshaped or live.keys() != saved.keys() or not plain or {*map(id, live.values())} - own:
            # Only the module knows where its extra state goes, and what it makes of older state.
            with backend.initializing():
                current, state = owned(module.state_dict()), OrderedDict()
                known = dict(zip(live, keys, strict=True))
                prefixes = {plain: wrapped for plain, wrapped, _ in _submodules(module)}
                for name, value in saved.items():
                    held, prefix = live.get(name), max(filter(name.startswith, prefixes), key=len)
                    key = known.get(name) or prefixes[prefix] + name.removeprefix(prefix)
                    as_is = id(held) in own and not pieces.is_sharded(held)
                    state[key] = pieces.whole(value) if as_is else pieces.copies_like(value, held)
            # No versions are saved. Only a module whose keys are not all there may migrate.
            older = {key.rpartition(".")[0] for key in keys if key not in state}
            versions = getattr(current, "_metadata", {})
            vars(state)["_metadata"] = {k: v for k, v in versions.items() if k not in older}

            def load(offered: dict[str, Any], reshaped: Mapping[str, str]) -> None:
                with backend.initializing():
                    self._offer(offered, list(live), reshaped)

            return Loading(partial(load, state, reshaped), partial(load, current, {}))

        sources = {tensor: saved[name] for name, tensor in tensors.items()}
        for tensor, value in sources.items():
            pieces.reserve(value, tensor)

        def apply() -> None:
            with backend.initializing():
                for tensor, value in sources.items():
                    pieces.fill(backend, tensor, value)

        return Loading(apply)

    def _live_state(self) -> tuple[list[str], dict[str, Any]]:
        # With `keep_vars`, tied weights are one object, and so are stored once.
        state = self.target.state_dict(keep_vars=True)
        if lazy := [key for key, value in state.items() if nn.parameter.is_lazy(value)]:
            raise CheckpointError(
                f"{abbreviate(lazy)} have no shapes yet. Call the model once first."
            )
        return list(state), dict(zip(plain_names(list(state)), state.values(), strict=True))

    def _offer(self, state: dict[str, Any], live: list[str], reshaped: Mapping[str, str]) -> None:
        """Let the module's own `load_state_dict` decide what it takes."""
        names = dict(zip(plain_names(list(state)), state, strict=True))
        reason = " ".join([differences(live, names, "model"), *[*reshaped.values()][:6]]).strip()
        lenient = {"strict": False} if reason and self.unmatched is not None else {}
        try:
            left = self.target.load_state_dict(copy.copy(state), **lenient)
        except (RuntimeError, KeyError):
            if not reason:
                raise
            if not lenient:
                self.mismatch(reason)
            for name, misfit in reshaped.items():
                self.mismatch(misfit, name)
                del state[names[name]]
            left = self.target.load_state_dict(state, **lenient)
        if lenient:
            missing, unused = map(plain_names, left) if left else (live, names)
            self.match_names(missing, unused, "model")

    def _without_obsolete(self, saved: dict[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """The saved entries, without those that the model says it no longer saves."""
        modules = {plain: module for plain, _, module in _submodules(self.target)}
        # transformers declares where a head keeps its base model, and what old files may hold.
        base = f"{getattr(modules[''], 'base_model_prefix', '')}."
        if base != "." and saved.keys().isdisjoint(live):
            added = base if base in modules else ""
            saved = {added + name.removeprefix(base): value for name, value in saved.items()}
        for name in saved.keys() - live.keys():
            for prefix in filter(name.startswith, modules):
                module, rest = modules[prefix], name.removeprefix(prefix)
                patterns = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
                buffer = rest in module._buffers and not _has_custom_loading(module)  # noqa: SLF001
                if buffer or any(re.search(pattern, rest) for pattern in patterns):
                    saved.pop(name, None)
        return saved

    def _check_tensors(self, live: Mapping[str, Tensor], saved: dict[str, Any]) -> dict[str, str]:
        """Remove what no module could load. Returns shape mismatches, which a module may accept."""
        first_names: dict[Tensor, str] = {}
        reshaped, converted = {}, []
        for name, tensor in ((name, tensor) for name, tensor in live.items() if name in saved):
            value, first = saved[name], first_names.setdefault(tensor, name)
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device. Call `to_empty` first.")
            if not isinstance(value, Tensor):
                self.mismatch(f"{name} was not saved as a tensor.", name)
            elif value.shape != tensor.shape:
                shapes = f"{tuple(value.shape)}, not {tuple(tensor.shape)}"
                reshaped[name] = f"{name} has shape {shapes}."
            elif value is not saved[first] and not _equal(value, saved[first]):
                self.mismatch(f"{name} is tied to {first}, but was saved with other values.", name)
            elif value.dtype != tensor.dtype:
                converted.append(f"{name} ({value.dtype} to {tensor.dtype})")
            if f"{self.name}/{name}" in (self.unmatched or ()):
                del saved[name]
        if converted:
            self.warnings.append(f"Loading the {self.name} converts {abbreviate(converted, 3)}.")
        return reshaped


def reshard(model: nn.Module) -> None:
    """After a forward with no backward, FSDP2 may still show gathered copies of its parameters."""
    for module in model.modules():
        if any(base.__name__ == "FSDPModule" for base in type(module).__bases__):
            cast(Any, module).reshard()


def _submodules(model: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    """Each submodule, with its prefix in a checkpoint and in the model. Wrappers come first."""
    for name, module in model.named_modules(remove_duplicate=False):
        wrapped = f"{name}.".lstrip(".").replace(RECOMPUTED, "")
        yield plain_name(wrapped), wrapped, module


def _has_custom_loading(module: nn.Module) -> bool:
    hooks = module._load_state_dict_pre_hooks | module._load_state_dict_post_hooks  # noqa: SLF001
    if not all(_module_name(hook).startswith(_HARMLESS_HOOKS) for hook in hooks.values()):
        return True
    # The overrides in torch's own layers, such as the norms, only migrate older state.
    methods = (getattr(module, name) for name in ("_load_from_state_dict", "load_state_dict"))
    return not all(_module_name(method).startswith("torch.nn.modules.") for method in methods)


def _module_name(function: object) -> str:
    return getattr(function, "__module__", None) or ""


def _equal(first: Tensor, second: Any) -> bool:
    alike = isinstance(second, Tensor) and first.dtype == second.dtype
    return alike and bytes_of(first) == bytes_of(second)
