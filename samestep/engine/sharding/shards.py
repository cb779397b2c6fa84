"""One optimizer's view of its sharded state, and the all-gather that ends its step."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.distributed.buckets import into_buckets, join
from samestep.distributed.collectives import gather_in_place
from samestep.distributed.fingerprints import uncounted
from samestep.engine.config import StepConfig
from samestep.engine.rules.param_sets import SetInputs
from samestep.engine.sharding.messages import LARGE, InFlight
from samestep.engine.sharding.tensors import GatherOnUse, ShardWrapper, whole
from samestep.state.flat_sharding import FlatSharding, joined
from samestep.state.store import States, StateStore


def division_for(config: StepConfig) -> FlatSharding | None:
    """How the ranks divide the state, if they do."""
    backend = config.backend
    if not config.shard_state or backend.world_size == 1:
        return None
    index = None if backend.capabilities.eager else backend.tensor([backend.rank])
    return FlatSharding(backend.rank, backend.world_size, index)


class Shards(ShardWrapper):
    """Shows the parts in a store as whole tensors.

    Attributes:
        watched: a user's own `apply_step` is running, which may look at any tensor at any time.
    """

    def __init__(self, backend: Backend, store: StateStore, watched: bool) -> None:
        assert store.division is not None
        super().__init__(backend, store.division)
        self._backend, self._store, self.watched = backend, store, watched
        self._updated: dict[Tensor, Tensor] = {}
        self._agreed: dict[Hashable, bool] = {}

    def whole_state(self, param: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
        """`state`, with a `GatherOnUse` for each part."""
        shards = {name: self._store.shard_of(param, name) for name in state}
        return {
            name: it if (shard := shards[name]) is None else self.lasting(it, shard.shape)
            for name, it in state.items()
        }

    def whole_inputs(self, inputs: SetInputs, parts: Mapping[Tensor, Tensor]) -> SetInputs:
        """The same for a set's state, and for the gradients of which this rank has `parts`."""
        params = inputs.members.params
        grads = [
            self.temporary(parts[param], param.shape) if param in parts else grad
            for param, grad in zip(params, inputs.grads, strict=True)
        ]
        return replace(
            inputs, grads=grads, states=list(map(self.whole_state, params, inputs.states))
        )

    @contextlib.contextmanager
    def shown_in(self, states: States, params: Iterable[Tensor]) -> Iterator[None]:
        """Have `optimizer.state` itself hold those, for code that reads it directly."""
        held = {param: dict(states[param]) for param in params if param in states}
        shown = {param: self.whole_state(param, state) for param, state in held.items()}
        for param, state in shown.items():
            states[param].update(state)
        try:
            yield
            self.publish()
        finally:
            self._updated = {}
            self.settle()
            for param, before in shown.items():
                for name, now in list(states[param].items()):
                    if now is before.get(name):
                        states[param][name] = held[param][name]
                    elif isinstance(
                        now, GatherOnUse
                    ):  # it is cut again as the state is next laid out
                        states[param][name] = whole(now)

    def is_addressable(self, param: Tensor) -> bool:
        """Whether `param` is memory of which a view can be kept and written."""
        return self._backend.capabilities.eager and type(param) in (Tensor, nn.Parameter)

    def holds_everywhere(self, case: Hashable, holds_here: bool) -> bool:
        """Whether all ranks have a kernel, say. They are asked once for each `case`."""
        backend = self._backend
        if backend.capabilities.eager and case not in self._agreed:
            with uncounted(backend):
                lacking = backend.all_reduce(backend.tensor([not holds_here]).int(), name="kernels")
            self._agreed[case] = not backend.to_host(lacking)
        return self._agreed.get(case, False)

    def updated(self, param: Tensor, part: Tensor) -> None:
        """Note that `part` is this rank's part of `param` from now on."""
        self._updated[param] = part

    def is_updated(self, param: Tensor) -> bool:
        """Whether `param` is behind its parts."""
        return param in self._updated

    def latest_part(self, param: Tensor) -> Tensor:
        """This rank's part of the weights, with any update that is still to be published."""
        return self._updated[param] if param in self._updated else self.part(param.detach())

    def publish(self) -> None:
        """Give every rank the updated weights."""
        self.settle()
        updated, self._updated = self._updated, {}
        large = {
            param: updated.pop(param)
            for param in list(updated)
            if self.is_addressable(param) and param.is_cpu and param.numel() >= LARGE
        }
        self._gather(updated)
        self._gather_in_place(large)

    def _gather(self, parts: Mapping[Tensor, Tensor]) -> None:
        def write(params: list[Tensor], gathered: Tensor) -> None:
            pieces = gathered.split([len(parts[param]) for param in params], dim=1)
            for param, rows in zip(params, pieces, strict=True):
                param.copy_(joined(rows, param.shape))

        in_flight = InFlight()
        buckets = into_buckets(parts, lambda p: p.numel() * p.element_size(), lambda p: p.dtype)
        for index, params in enumerate(buckets):
            flat = join([parts[param] for param in params])
            pending = self.group.all_gather_async(flat, name=f"weights, bucket {index}")
            in_flight.add(pending, partial(write, params))
        in_flight.finish()

    def _gather_in_place(self, parts: Mapping[Tensor, Tensor]) -> None:
        moving = []  # all at once, since they need no memory
        for index, (param, part) in enumerate(parts.items()):
            flat, shard = param.detach().ravel(), self.division.shard(param.shape)
            flat[shard.start : shard.stop] = part[: shard.stop - shard.start]
            moving.append(gather_in_place(self.group, flat, len(part), f"weight {index}"))
        for param, pending in zip(parts, moving, strict=True):
            param.copy_(pending.wait().view(param.shape))  # free in place, but autograd hears of it


def whole_on_host(
    backend: Backend, store: StateStore, param: Tensor, name: str, tensor: Tensor
) -> Tensor:
    """All of a slot. If it is sharded, every rank must ask."""
    if (shard := store.shard_of(param, name)) is None:
        return backend.to_host(tensor)
    with torch.no_grad():
        rows = backend.to_host(backend.all_gather(tensor, name=f"the whole of {name}"))
    whole = joined(rows, shard.shape)
    return whole if whole.numel() == rows.numel() else whole.clone()
