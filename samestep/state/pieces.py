"""Tensors that no rank holds whole: a live `LocalShard`, and a checkpoint's `LazyTensor`.

Both have the full shape, so that state is checked in the same way however it is sharded.
A piece is a shard as a checkpoint stores it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from samestep._errors import CheckpointError
from samestep.state import dtensors
from samestep.state.regions import Region, Shape, Tiling, copy_overlap
from samestep.state.slots import is_dtensor
from samestep.state.store import Allocator
from samestep.utils.trees import items_of, map_tensors, with_items

_HOST = torch.device("cpu")


class ShapeOnly(Tensor):
    """A tensor with a shape and a dtype, but no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def __new__(cls, shape: Shape, dtype: torch.dtype, *_: Any) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_HOST)  # noqa: SLF001

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{type(self).__name__} tensor of shape {tuple(self.shape)}>"


class LocalShard(ShapeOnly):
    """This rank's `region` of a tensor. `local` holds those elements, and then any padding."""

    def __new__(cls, shape: Shape, region: Region, local: Tensor) -> Any:
        return super().__new__(cls, shape, local.dtype)

    def __init__(self, shape: Shape, region: Region, local: Tensor) -> None:
        self.region, self.local = region, local

    def elements(self, fetch: Callable[[Tensor], Tensor]) -> Tensor:
        """The region, on the host. Slicing on the device would give each rank its own graph."""
        return fetch(self.local).reshape(-1)[: self.region.size].view(self.region.shape)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten, shard = torch.ops.aten, args[0]
        if func not in (aten.detach.default, aten.clone.default, aten._to_copy.default):  # noqa: SLF001
            raise CheckpointError(
                f"A hook or a wrapper called {func} on sharded state, of which each rank has only "
                "a shard. Pass the optimizer without it."
            )
        return LocalShard(shard.shape, shard.region, func(shard.local, **(kwargs or {})))


class Source(Protocol):
    """Where pieces are stored. A `Checkpoint` is one."""

    def piece(self, rank: int, key: str) -> Tensor: ...

    def verify_opened(self) -> None: ...


class LazyTensor(ShapeOnly):
    """A saved tensor whose pieces are read as they are needed. Any operation on it reads all.

    Attributes:
        is_reserved: whether a reader has said which region it needs.
    """

    def __new__(cls, key: str, tiling: Tiling, source: Source) -> Any:
        return super().__new__(cls, tiling.shape, tiling.dtype)

    def __init__(self, key: str, tiling: Tiling, source: Source) -> None:
        self._key, self._tiling, self._source = key, tiling, source
        self.is_reserved = False

    def reserve(self, region: Region | None = None) -> list[tuple[Region, Tensor]]:
        """Open the pieces that hold any of `region`, or all, so that they will be verified."""
        self.is_reserved, regions = True, self._tiling.regions
        ranks = regions if region is None else self._tiling.ranks_for(region)
        return [(regions[rank], self._source.piece(rank, self._key)) for rank in ranks]

    def verified_pieces(self, region: Region) -> list[tuple[Region, Tensor]]:
        pieces = self.reserve(region)
        self._source.verify_opened()
        return pieces

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*map_tensors(whole, args), **map_tensors(whole, kwargs or {}))


def is_sharded(value: object) -> bool:
    """Whether `value` is a live tensor of which this rank may hold only a shard."""
    return isinstance(value, Tensor) and (isinstance(value, LocalShard) or is_dtensor(value))


def local_shard(tensor: Tensor) -> LocalShard:
    """What this rank has of a tensor that `is_sharded`. Raises a `ValueError` if it is unclear."""
    if isinstance(tensor, LocalShard):
        return tensor
    return LocalShard(tuple(tensor.shape), dtensors.region_of(tensor), dtensors.local_of(tensor))


def whole(value: Tensor) -> Tensor:
    """A `LazyTensor` read into an ordinary tensor, and any other tensor as it is."""
    if not isinstance(value, LazyTensor):
        return value
    return _read_region(value, Region.flat(0, value.numel()), value.numel()).view(value.shape)


def reserve(value: object, target: object) -> None:
    """Announce `fill(target, value)`, so that only the pieces that it will read are verified."""
    if isinstance(target, Tensor) and is_sharded(target):
        region = local_shard(target).region
        if isinstance(value, LazyTensor) and value.shape == target.shape:
            value.reserve(region)


def fill(allocator: Allocator, target: Tensor, value: Tensor) -> None:
    """Assign `value` to `target`, of which either may be sharded. No other rank takes part."""
    if not is_sharded(target) or is_dtensor(value):
        allocator.assign(target, whole(value))
    elif (shard := local_shard(target)).local.numel():
        allocator.assign(shard.local, _local_for(shard, value))


def copy_of(value: Tensor, like: object = None) -> Tensor:
    """A copy of a saved tensor. If `like` has its shape and is sharded, so is the copy."""
    if not (isinstance(like, Tensor) and is_sharded(like)) or like.shape != value.shape:
        return whole(value) if isinstance(value, LazyTensor) else value.detach().clone()
    if is_sharded(value):
        return value.detach().clone()
    if isinstance(like, LocalShard):
        return LocalShard(tuple(like.shape), like.region, _local_for(like, value))
    copy = torch.empty_like(like.detach(), dtype=value.dtype)
    (shard := local_shard(copy)).local.copy_(_local_for(shard, value))
    return copy


def copies_like(saved: Any, live: Any) -> Any:
    """A copy of nested state, with each tensor sharded like the one at its path in `live`."""
    if isinstance(saved, Tensor):
        return copy_of(saved, live)
    if (items := items_of(saved)) is None:
        return saved
    held = items_of(live) or {}
    return with_items(saved, {key: copies_like(item, held.get(key)) for key, item in items.items()})


def copies_beside(state: Any, param: Tensor) -> Any:
    """A copy of a parameter's nested state, on its device or its mesh."""

    def copy(value: Tensor) -> Tensor:
        if not is_dtensor(param) or value.ndim == 0:
            return copy_of(value).to(param.device)
        # A DTensor's `new_empty` is replicated, as is what an optimizer makes with `new_zeros`.
        same = value.shape == param.shape
        return copy_of(value, param if same else param.detach().new_empty(value.shape))

    return map_tensors(copy, state)


def _local_for(shard: LocalShard, value: Tensor) -> Tensor:
    if isinstance(value, LocalShard) and value.region == shard.region:
        return value.local
    return _read_region(value, shard.region, shard.local.numel()).view(shard.local.shape)


def _read_region(value: Tensor, region: Region, length: int) -> Tensor:
    """A new vector on the host, with that region of `value` and then zeros."""
    vector = torch.empty(length, dtype=value.dtype, device=_HOST)
    vector[region.size :].zero_()
    if not region.size:
        return vector
    shape, target = tuple(value.shape), vector[: region.size].view(region.shape)
    if isinstance(value, LazyTensor):
        sources = value.verified_pieces(region)
    else:
        everything = Region(tuple(((0, size),) for size in shape or (1,)))
        sources = [(everything, value.detach().cpu().reshape(everything.shape))]
    for stored, source in sources:
        copy_overlap(shape, region, target, stored, source)
    return vector
