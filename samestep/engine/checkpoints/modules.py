"""A module's part of a checkpoint."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, cast

from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.engine.checkpoints.checkpointable import (
    Checkpointable,
    Loading,
    require_same_names,
)
from samestep.state import pieces
from samestep.state.errors import CheckpointError, some
from samestep.state.names import plain_names
from samestep.state.parts import Part
from samestep.state.shards import bytes_of

# FSDP2's load hooks only reshard, and those of activation checkpointing only rename.
_HARMLESS_HOOKS = (
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed._composable.fsdp.",
    "torch.distributed.algorithms._checkpoint.",
)


class ModuleState(Checkpointable):
    """Its `state_dict()`, under names that no wrapper has marked."""

    kinds = ("module",)

    def weights(self) -> Iterable[Tensor]:
        return itertools.chain(self.target.parameters(), self.target.buffers())

    def capture(self) -> Part:
        return Part("module", type(self.target).__name__, self._entries()[1])

    def check(self, part: Part, backend: Backend) -> Loading:
        (keys, live), saved, module = self._entries(), part.state, self.target
        tensors = {name: value for name, value in live.items() if isinstance(value, Tensor)}
        # Trainer, for one, saves a tied weight under only one of its names.
        values = {tensor: saved[name] for name, tensor in tensors.items() if name in saved}
        saved = {name: values[it] for name, it in tensors.items() if it in values} | saved
        require_same_names(live, saved, "model")
        particular = [it for it in module.modules() if _loads_in_its_own_way(it)]
        self._check_tensors(tensors, saved, {id(b) for it in particular for b in it.buffers()})
        own = set(map(id, self.weights()))
        if particular or not all(id(value) in own for value in live.values()):
            # Only the module knows where its extra state goes, or what its hooks must hear.
            def load(state: dict[str, Any]) -> None:
                with backend.initializing():
                    module.load_state_dict(state)

            with backend.initializing():
                current = module.state_dict()
                whole = copy.copy(current)  # with the modules' versions, so that none migrates
                for key, name in zip(keys, live, strict=True):
                    value, held = saved[name], live[name]
                    as_it_is = id(held) in own and not pieces.is_sharded(held)
                    whole[key] = (
                        pieces.whole(value) if as_it_is else pieces.copies_like(value, held)
                    )
                return Loading.attempted(load, whole, current)

        sources = {tensor: saved[name] for name, tensor in tensors.items()}
        for tensor, value in sources.items():
            pieces.reserve(value, tensor)

        def apply() -> None:
            with backend.initializing():
                for tensor, value in sources.items():
                    pieces.fill(backend, tensor, value)

        return Loading(apply)

    def _entries(self) -> tuple[list[str], dict[str, Any]]:
        # With `keep_vars`, tied weights are one object, and so are stored once.
        state = self.target.state_dict(keep_vars=True)
        if lazy := [key for key, value in state.items() if nn.parameter.is_lazy(value)]:
            raise CheckpointError(f"{some(lazy)} have no shapes yet. Call the model once first.")
        return list(state), dict(zip(plain_names(list(state)), state.values(), strict=True))

    def _check_tensors(
        self, live: Mapping[str, Tensor], saved: Mapping[str, Any], resizable: set[int]
    ) -> None:
        """A module that loads in its own way decides the shapes of its `resizable` buffers."""
        first_names: dict[Tensor, str] = {}
        misfits, converted = [], []
        for name, tensor in live.items():
            value, first = saved[name], first_names.setdefault(tensor, name)
            if tensor.is_meta:
                misfits.append(f"{name} is on the meta device")
            elif not isinstance(value, Tensor):
                misfits.append(f"{name} was saved as no tensor")
            elif value.shape != tensor.shape and id(tensor) not in resizable:
                misfits.append(f"{name} has shape {tuple(value.shape)}, not {tuple(tensor.shape)}")
            elif value is not saved[first] and not _equal(value, saved[first]):
                misfits.append(f"{name} is tied to {first}, but was saved with other values")
            elif value.dtype != tensor.dtype:
                converted.append(f"{name} ({value.dtype} to {tensor.dtype})")
        if misfits:
            raise ValueError(f"{some(misfits)}.")
        if converted:
            self.warnings.append(f"Loading the {self.name} converts {some(converted, 3)}.")


def reshard(model: nn.Module) -> None:
    """After a forward with no backward, FSDP2 may still show gathered copies of its parameters."""
    for module in model.modules():
        if any(kind.__name__ == "FSDPModule" for kind in type(module).__bases__):
            cast(Any, module).reshard()


def _loads_in_its_own_way(module: nn.Module) -> bool:
    hooks = module._load_state_dict_pre_hooks | module._load_state_dict_post_hooks  # noqa: SLF001
    if not all(_home_of(it).startswith(_HARMLESS_HOOKS) for it in hooks.values()):
        return True
    # The overrides in torch's own layers, such as the norms, only migrate older state.
    methods = (getattr(module, name) for name in ("_load_from_state_dict", "load_state_dict"))
    return not all(_home_of(it).startswith("torch.nn.modules.") for it in methods)


def _home_of(function: object) -> str:
    return getattr(function, "__module__", None) or ""


def _equal(first: Tensor, second: Any) -> bool:
    alike = isinstance(second, Tensor) and first.dtype == second.dtype
    return alike and bytes_of(first) == bytes_of(second)
