"""A module's part of a checkpoint."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.engine.checkpoints.checkpointable import (
    Checkpointable,
    Loading,
    owned,
    require_same_names,
)
from samestep.state.errors import CheckpointError, some
from samestep.state.names import plain_names
from samestep.state.parts import Part
from samestep.state.shards import bytes_of
from samestep.state.slots import is_dtensor


class ModuleState(Checkpointable):
    """Its `state_dict()`, under names that no wrapper has marked."""

    kinds = ("module",)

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
        own = set(map(id, itertools.chain(module.parameters(), module.buffers())))
        if particular or not all(id(value) in own for value in live.values()):
            # Only the module knows where its extra state goes, or what its hooks must hear.
            def load(state: dict[str, Any]) -> None:
                with backend.initializing():
                    module.load_state_dict(state)

            with backend.initializing():
                current = module.state_dict()
                whole = copy.copy(current)  # with the modules' versions, so that none migrates
                for key, name in zip(keys, live, strict=True):
                    whole[key] = saved[name] if id(live[name]) in own else owned(saved[name])
                return Loading.attempted(load, whole, current)

        def apply() -> None:
            with backend.initializing():
                for tensor, name in {tensor: name for name, tensor in tensors.items()}.items():
                    backend.assign(tensor, saved[name])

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
        misfits, cast = [], []
        for name, tensor in live.items():
            value, first = saved[name], first_names.setdefault(tensor, name)
            if tensor.is_meta or is_dtensor(tensor):
                misfits.append(f"{name} is sharded or on the meta device")
            elif not isinstance(value, Tensor):
                misfits.append(f"{name} was saved as no tensor")
            elif value.shape != tensor.shape and id(tensor) not in resizable:
                misfits.append(f"{name} has shape {tuple(value.shape)}, not {tuple(tensor.shape)}")
            elif value is not saved[first] and not _equal(value, saved[first]):
                misfits.append(f"{name} is tied to {first}, but was saved with other values")
            elif value.dtype != tensor.dtype:
                cast.append(f"{name} ({value.dtype} to {tensor.dtype})")
        if misfits:
            raise ValueError(f"{some(misfits)}.")
        if cast:
            self.warnings.append(f"Loading the {self.name} converts {some(cast, 3)}.")


def _loads_in_its_own_way(module: nn.Module) -> bool:
    if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:  # noqa: SLF001
        return True
    # The overrides in torch's own layers, such as the norms, only migrate older state.
    methods = (getattr(module, name) for name in ("_load_from_state_dict", "load_state_dict"))
    return not all(getattr(it, "__module__", "").startswith("torch.nn.modules.") for it in methods)


def _equal(first: Tensor, second: Any) -> bool:
    alike = isinstance(second, Tensor) and first.dtype == second.dtype
    return alike and bytes_of(first) == bytes_of(second)
