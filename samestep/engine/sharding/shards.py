"""One optimizer's view of its sharded state, and the all-gather that ends its step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep._errors import CollectiveError
from samestep.backends.base import Backend
from samestep.distributed import notices
from samestep.distributed.buckets import join
from samestep.engine.config import StepConfig
from samestep.engine.param_sets import SetInputs
from samestep.engine.sharding.messages import InFlight, Span, messages
from samestep.engine.sharding.tensors import Split, Splitter, whole
from samestep.state.sharding import Division, joined
from samestep.state.store import States, StateStore


def division_for(config: StepConfig) -> Division | None:
    """How the ranks divide the state, if they do."""
    backend = config.backend
    if not config.shard_state or backend.world_size == 1:
        return None
    index = None if backend.capabilities.eager else backend.tensor([backend.rank])
    return Division(backend.rank, backend.world_size, index)


class Shards(Splitter):
    """Shows the parts in a store as whole tensors.

    Attributes:
        watched: a user's own `apply_step` is running, which may look at any tensor at any time.
    """

    def __init__(self, backend: Backend, store: StateStore, watched: bool) -> None:
        assert store.division is not None
        super().__init__(backend, store.division)
        self._backend, self._store, self.watched = backend, store, watched
        self._updated: dict[Tensor, Tensor] = {}

    def whole_state(self, param: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
        """`state`, with a `Split` for each part."""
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
                    elif isinstance(now, Split):  # it is cut again as the state is next laid out
                        states[param][name] = whole(now)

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
        params, parts, self._updated = list(self._updated), list(self._updated.values()), {}
        backend, in_flight = self._backend, InFlight()
        arrivals = [_Arrival(param, self.division, backend) for param in params]

        def write(spans: list[Span], gathered: Tensor) -> None:
            pieces = gathered.split([span.length for span in spans], dim=1)
            for span, piece in zip(spans, pieces, strict=True):
                arrivals[span.place].write(span.entries, piece)

        for index, spans in enumerate(
            messages(backend, list(map(len, parts)), [it.dtype for it in parts])
        ):
            flat = join([parts[place][entries] for place, entries in spans])
            pending = backend.all_gather_async(flat, name=f"weights, message {index}")
            in_flight.add(pending, partial(write, spans))
        in_flight.finish()


class _Arrival:
    """A weight that comes in pieces: some columns of its `Division.rows` at a time."""

    def __init__(self, param: Tensor, division: Division, backend: Backend) -> None:
        self._param, self._ranks = param, division.ranks
        self._length = self._missing = division.length(param.numel())
        in_place = backend.capabilities.eager and param.is_contiguous()
        self._in_place = in_place and param.numel() % division.ranks == 0
        self._rows = param.detach().view(division.ranks, -1) if self._in_place else None

    def write(self, columns: slice, piece: Tensor) -> None:
        self._missing -= piece.shape[1]
        if self._rows is None and self._missing:
            self._rows = piece.new_empty(self._ranks, self._length)
        if self._rows is not None:
            self._rows[:, columns].copy_(piece)
        if not (self._in_place or self._missing):
            self._param.copy_(
                joined(piece if self._rows is None else self._rows, self._param.shape)
            )
            self._rows = None


def require_every_rank(backend: Backend) -> None:
    """Refuse a `state_dict()` on some ranks, whose collectives would meet others of the rest."""
    board = notices.boards.get(backend)
    if board is None or not board.exists():
        return
    try:
        with board.meeting("state_dict", backend.world_size, backend.timeout, urgent=False):
            pass
    except notices.NoMeeting as reason:
        raise CollectiveError(
            f"With shard_state, state_dict() gathers every rank's part, but {reason}. Call it on "
            "every rank, and write it on one. `samestep.save` needs less memory."
        ) from None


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
