"""`Group`: all-reduce, all-gather, broadcast and reduce-scatter, alike on every vendor."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from samestep.distributed import store_barrier
from samestep.distributed.deadline import CollectiveCall, resolve_timeout, wait_for
from samestep.distributed.transport import Transfer, Transport

Reduction = Literal["sum", "mean", "max", "min"]


class Pending:
    """The result of a collective that may still be running."""

    def __init__(self, finish: Callable[[], Tensor]) -> None:
        self._finish = finish
        self._result: Tensor | None = None

    def wait(self) -> Tensor:
        """The result. Raises `CollectiveError` if a rank fails or the deadline passes."""
        if self._result is None:
            self._result = self._finish()
            del self._finish  # which holds the buffers that were sent
        return self._result


#: The thread that made each group of several ranks. A world comes before its subgroups.
makers = WeakIdKeyDictionary()


class Group:
    """Some ranks, and the collectives among them. A backend is the group of all ranks.

    Every collective takes a tensor of any real dtype and layout, with the same shape on
    all ranks. It leaves that tensor alone and returns a new one. `name` appears in errors.
    Each has an `_async` twin, which returns a `Pending`.

    Attributes:
        rank: this rank's index in the group.
        world_size: the number of ranks in the group.
        device: where this rank's tensors live.
    """

    def __init__(
        self, device: torch.device, transport: Transport | None, timeout: float | None = None
    ) -> None:
        self.device = device
        self.rank = transport.rank if transport else 0
        self.world_size = transport.size if transport else 1
        self._transport = transport if self.world_size > 1 else None
        self._timeout = resolve_timeout(timeout)
        self._world = self
        self._members = tuple(range(self.world_size))
        self._subgroups: dict[tuple[tuple[int, ...], ...], Group] = {}
        self._calls = 0
        self._bytes_sent = 0
        if self._transport is not None:
            makers[self] = threading.get_ident()

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent in all its groups, as a ring would send it."""
        world: Group = self._world
        return world._bytes_sent

    @bytes_sent.setter
    def bytes_sent(self, count: int) -> None:
        world: Group = self._world
        world._bytes_sent = count

    @property
    def timeout(self) -> float:
        """The deadline of each collective, in seconds."""
        world: Group = self._world
        return world._timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._timeout = resolve_timeout(seconds)

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum", *, name: str = "") -> Tensor:
        """Combine the ranks' tensors element by element. Half precision is added in float32."""
        return self.all_reduce_async(tensor, op, name=name).wait()

    def all_gather(self, tensor: Tensor, *, name: str = "") -> Tensor:
        """Stack the ranks' tensors, in rank order, along a new first dimension."""
        return self.all_gather_async(tensor, name=name).wait()

    def broadcast(self, tensor: Tensor, source: int = 0, *, name: str = "") -> Tensor:
        """The tensor of the group's rank `source`."""
        return self.broadcast_async(tensor, source, name=name).wait()

    def reduce_scatter(
        self, tensor: Tensor, op: Literal["sum", "mean"] = "sum", *, name: str = ""
    ) -> Tensor:
        """This rank's equal share, along the first dimension, of `all_reduce`."""
        return self.reduce_scatter_async(tensor, op, name=name).wait()

    def barrier(self, *, name: str = "") -> None:
        """Wait until every rank has come here."""
        if transport := self._transport:
            label = _label("barrier", name)
            self._start(label, 0, lambda: transport.barrier(self.device, label)).wait().cpu()

    def subgroup(self, partition: Sequence[Sequence[int]]) -> Group:
        """Split all ranks into equal parts, such as `[[0, 2], [1, 3]]`, and return this rank's.

        Every rank passes the same partition. Ranks keep their order within a part.
        """
        if self._world is not self:
            raise ValueError("A subgroup cannot be split again. Split the backend instead.")
        parts = tuple(sorted(tuple(sorted(part)) for part in partition))
        if tuple(sorted(itertools.chain(*parts))) != self._members or len(set(map(len, parts))) > 1:
            raise ValueError(
                f"{partition} must split ranks 0 to {self.world_size - 1} into parts of equal size."
            )
        if len(parts) == 1:
            return self
        if parts not in self._subgroups:
            transport = self._transport if len(parts[0]) > 1 else None
            group: Group = Group(self.device, transport.subgroup(parts) if transport else None)
            group._world = self
            group._members = next(part for part in parts if self.rank in part)
            self._subgroups[parts] = group
        return self._subgroups[parts]

    def all_reduce_async(self, tensor: Tensor, op: Reduction = "sum", *, name: str = "") -> Pending:
        """Start `all_reduce`."""
        _check_reduction(tensor, op, ("sum", "mean", "max", "min"))
        if op in ("max", "min"):
            gathered = self._gather(tensor, _label("all_reduce", name))
            return _then(gathered, lambda stack: _extreme(stack, op))
        total = self.sum_in_place(_summable_copy(tensor), name)
        return _then(
            total, lambda flat: self._finish_sum(flat, op, tensor.dtype).view(tensor.shape)
        )

    def all_gather_async(self, tensor: Tensor, *, name: str = "") -> Pending:
        """Start `all_gather`."""
        return self._gather(tensor, _label("all_gather", name))

    def broadcast_async(self, tensor: Tensor, source: int = 0, *, name: str = "") -> Pending:
        """Start `broadcast`."""
        if not 0 <= source < self.world_size:
            raise ValueError(f"source must be a rank below {self.world_size}, not {source}.")
        label, flat = _label("broadcast", name), _flat_copy(tensor, tensor.dtype)
        copies = self.world_size - 1 if source == self.rank else 0
        moved = self._move(label, flat, copies, lambda via: via.broadcast(flat, source, label))
        return _then(moved, lambda result: result.view(tensor.shape))

    def reduce_scatter_async(
        self, tensor: Tensor, op: Literal["sum", "mean"] = "sum", *, name: str = ""
    ) -> Pending:
        """Start `reduce_scatter`."""
        _check_reduction(tensor, op, ("sum", "mean"))
        if tensor.ndim == 0 or len(tensor) % self.world_size:
            raise ValueError(
                f"reduce_scatter cannot split a tensor of shape {tuple(tensor.shape)} among "
                f"{self.world_size} ranks. Pad its first dimension to a multiple of that."
            )
        shape = (len(tensor) // self.world_size, *tensor.shape[1:])
        share = sum_scatter(self, _summable_copy(tensor), name)
        return _then(share, lambda total: self._finish_sum(total, op, tensor.dtype).view(shape))

    def sum_in_place(self, flat: Tensor, name: str) -> Pending:
        """Add up flat buffers in their own dtype, where the vendor can, and without a copy."""
        label = _label("all_reduce", name)
        if self._transport and flat.dtype not in self._transport.sum_dtypes:
            flat = _summable_copy(flat)
        return self._move(label, flat, 2 - 2 / self.world_size, lambda via: via.sum(flat, label))

    def _gather(self, tensor: Tensor, label: str) -> Pending:
        flat = _flat_copy(tensor, tensor.dtype)
        moved = self._move(label, flat, self.world_size - 1, lambda via: via.gather(flat, label))
        return _then(moved, lambda result: result.view(self.world_size, *tensor.shape))

    def _finish_sum(self, total: Tensor, op: str, dtype: torch.dtype) -> Tensor:
        return (total / self.world_size if op == "mean" else total).to(dtype)

    def _move(
        self, label: str, flat: Tensor, copies: float, primitive: Callable[[Transport], Transfer]
    ) -> Pending:
        transport = self._transport
        if transport is None or flat.numel() == 0:
            return Pending(lambda: flat)
        if flat.device.type != self.device.type:
            raise ValueError(
                f"{label} was given a tensor on {flat.device}. Move it to {self.device} first."
            )
        sent = round(copies * flat.numel() * flat.element_size())
        return self._start(label, sent, lambda: primitive(transport))

    def _start(self, label: str, sent: int, primitive: Callable[[], Transfer]) -> Pending:
        world, transport = self._world, self._transport
        assert transport is not None
        call = CollectiveCall(label, self._calls, self._members, world.rank)
        self._calls += 1
        store_barrier.record(world, transport, call)
        self.bytes_sent += sent
        with world.around_collective():
            transfer = primitive()

        def finish() -> Tensor:
            wait_for(transfer, call, transport, self.timeout)
            return transfer.output

        return Pending(finish)

    # Hooks

    def around_collective(self) -> AbstractContextManager[None]:
        """Lets a backend that records graphs run a collective that is in none."""
        return contextlib.nullcontext()


# These are for the library alone, and so are not methods of `Group`.


def sum_scatter(group: Group, flat: Tensor, name: str) -> Pending:
    """What `sum_in_place` is to `all_reduce`, for `reduce_scatter`."""
    label, transport = _label("reduce_scatter", name), _transport_of(group)
    if transport and flat.dtype not in transport.sum_dtypes:
        flat = _summable_copy(flat)
    copies = 1 - 1 / group.world_size
    return group._move(label, flat, copies, lambda via: via.sum_scatter(flat, label))  # noqa: SLF001


def gather_in_place(group: Group, flat: Tensor, length: int, name: str) -> Pending:
    """Fill `flat`, of which each rank in turn has the next `length` elements, or the last few.

    Each rank broadcasts, since on a CPU the vendors' all-gathers copy the result once more.
    """
    label, transport, shards = _label("all_gather", name), _transport_of(group), flat.split(length)
    assert transport is not None

    def start() -> Transfer:
        moving = [
            (shard, transport.broadcast(shard, rank, f"{label}, part {rank}"))
            for rank, shard in enumerate(shards)
        ]

        def wait(seconds: float) -> bool:
            while moving and moving[-1][1].wait(seconds):
                shard, transfer = moving.pop()
                if transfer.output is not shard:
                    shard.copy_(transfer.output)
            return not moving

        return Transfer(flat, wait)

    sent = (group.world_size - 1) * length * flat.element_size()
    return group._start(label, sent, start)  # noqa: SLF001


def has_all_to_all(group: Group) -> bool:
    """Whether the group has several ranks, and a transport that implements `all_to_all`."""
    method = getattr(type(_transport_of(group)), "all_to_all", None)
    return method not in (None, Transport.all_to_all)


def all_to_all(
    group: Group, flat: Tensor, sent: Sequence[int], received: Sequence[int], name: str
) -> Pending:
    """See `Transport.all_to_all`."""
    label, transport = _label("all_to_all", name), _transport_of(group)
    assert transport is not None
    leaving = sum(sent) - sent[group.rank]
    start = functools.partial(transport.all_to_all, flat, sent, received, label)
    return group._start(label, leaving, start)  # noqa: SLF001


def calls_of_this_thread(group: Group) -> int:
    """The group's count of collectives. 0 in a prefetching thread, where it would be a race."""
    return group._calls if makers.get(group) == threading.get_ident() else 0  # noqa: SLF001


def _transport_of(group: Group) -> Transport | None:
    return group._transport  # noqa: SLF001


def _then(pending: Pending, convert: Callable[[Tensor], Tensor]) -> Pending:
    return Pending(lambda: convert(pending.wait()))


def _label(collective: str, name: str) -> str:
    return f"{collective}({name})" if name else collective


def _check_reduction(tensor: Tensor, op: str, allowed: tuple[str, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"A collective takes a tensor, not {tensor!r}. Use backend.tensor(value).")
    if op not in allowed:
        raise ValueError(f"op must be one of {', '.join(allowed)}, not {op!r}.")
    if op == "mean" and not tensor.is_floating_point():
        raise ValueError(f"The mean of {tensor.dtype} would be truncated. Convert it to a float.")


def _extreme(stack: Tensor, op: str) -> Tensor:
    """The max or min over ranks. Vendors' own, and XLA's `amax`, can drop a NaN."""
    extreme = stack.amax(dim=0) if op == "max" else stack.amin(dim=0)
    if not stack.is_floating_point():
        return extreme
    return torch.where(stack.isnan().any(dim=0), torch.full_like(extreme, torch.nan), extreme)


def _flat_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_complex():
        raise ValueError("Collectives take dense, real tensors. Use to_dense() or view_as_real().")
    return tensor.detach().to(dtype).clone(memory_format=torch.contiguous_format).view(-1)


def _summable_copy(tensor: Tensor) -> Tensor:
    if tensor.element_size() >= 4:
        return _flat_copy(tensor, tensor.dtype)
    return _flat_copy(tensor, torch.float32 if tensor.is_floating_point() else torch.int32)
