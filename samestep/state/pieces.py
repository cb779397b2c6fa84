"""Tensors that no rank has whole: one's live `LocalShard`, and a checkpoint's `LazyTensor` pieces.

Both have the whole's shape, so that state is checked in the same way however it is cut.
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


class _Hollow(Tensor):
    """A shape and a dtype, with no memory behind them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def __new__(cls, shape: Shape, dtype: torch.dtype, *_: Any) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_HOST)  # noqa: SLF001

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{type(self).__name__} tensor of shape {tuple(self.shape)}>"


class LocalShard(_Hollow):
    """This rank's `region` of a tensor. `local` holds those entries, and then any padding."""

    def __new__(cls, shape: Shape, region: Region, local: Tensor) -> Any:
        return super().__new__(cls, shape, local.dtype)

    def __init__(self, shape: Shape, region: Region, local: Tensor) -> None:
        self.region, self.local = region, local

    def entries(self, fetch: Callable[[Tensor], Tensor]) -> Tensor:
        """Them alone, on the host. Cutting on the device would give each replica its own graph."""
        return fetch(self.local).reshape(-1)[: self.region.size].view(self.region.shape)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten, piece = torch.ops.aten, args[0]
        if func not in (aten.detach.default, aten.clone.default, aten._to_copy.default):  # noqa: SLF001
            raise CheckpointError(
                f"A hook or a wrapper called {func} on sharded state, of which each rank has only "
                "a piece. Pass the optimizer without it."
            )
        return LocalShard(piece.shape, piece.region, func(piece.local, **(kwargs or {})))


class Source(Protocol):
    """Where pieces are stored. A `Checkpoint` is one."""

    def piece(self, rank: int, key: str) -> Tensor: ...

    def verify_opened(self) -> None: ...


class LazyTensor(_Hollow):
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

    def pieces(self, region: Region) -> list[tuple[Region, Tensor]]:
        """The same pieces, verified."""
        pieces = self.reserve(region)
        self._source.verify_opened()
        return pieces

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*map_tensors(whole, args), **map_tensors(whole, kwargs or {}))


def is_sharded(value: object) -> bool:
    """Whether it is a live tensor of which this rank may have only some."""
    return isinstance(value, Tensor) and (isinstance(value, LocalShard) or is_dtensor(value))


def piece_of(tensor: Tensor) -> LocalShard:
    """What this rank has of a tensor that `is_sharded`. Raises a `ValueError` if it is unclear."""
    if isinstance(tensor, LocalShard):
        return tensor
    return LocalShard(tuple(tensor.shape), dtensors.region_of(tensor), dtensors.local_of(tensor))


def whole(value: Tensor) -> Tensor:
    """An ordinary tensor for one that is `LazyTensor`, and any other as it is."""
    if not isinstance(value, LazyTensor):
        return value
    return _entries(value, Region.flat(0, value.numel()), value.numel()).view(value.shape)


def reserve(value: object, target: object) -> None:
    """Say that `value` is due to `fill` `target`, so that only what that reads is verified."""
    if isinstance(target, Tensor) and is_sharded(target):
        region = piece_of(target).region
        if isinstance(value, LazyTensor) and value.shape == target.shape:
            value.reserve(region)


def fill(allocator: Allocator, target: Tensor, value: Tensor) -> None:
    """Assign `value` to `target`, of which either may be in pieces. No other rank takes part."""
    if not is_sharded(target) or is_dtensor(value):
        allocator.assign(target, whole(value))
    elif (piece := piece_of(target)).local.numel():
        allocator.assign(piece.local, _local_for(piece, value))


def copy_of(value: Tensor, like: object = None) -> Tensor:
    """A copy of a saved tensor. If `like` has its shape and is sharded, so is the copy."""
    if not (isinstance(like, Tensor) and is_sharded(like)) or like.shape != value.shape:
        return whole(value) if isinstance(value, LazyTensor) else value.detach().clone()
    if is_sharded(value):
        return value.detach().clone()
    if isinstance(like, LocalShard):
        return LocalShard(tuple(like.shape), like.region, _local_for(like, value))
    copy = torch.empty_like(like.detach(), dtype=value.dtype)
    (piece := piece_of(copy)).local.copy_(_local_for(piece, value))
    return copy


def copies_like(saved: Any, live: Any) -> Any:
    """A copy of nested state, with each tensor sharded like the one in its place in `live`."""
    if isinstance(saved, Tensor):
        return copy_of(saved, live)
    if (items := items_of(saved)) is None:
        return saved
    twins = items_of(live) or {}
    return with_items(saved, {key: copies_like(it, twins.get(key)) for key, it in items.items()})


def copies_beside(state: Any, param: Tensor) -> Any:
    """A copy of a parameter's nested state, on its device or its mesh."""

    def copy(value: Tensor) -> Tensor:
        if not is_dtensor(param) or value.ndim == 0:
            return copy_of(value).to(param.device)
        # A DTensor's `new_empty` is replicated, as is what an optimizer makes with `new_zeros`.
        same = value.shape == param.shape
        return copy_of(value, param if same else param.detach().new_empty(value.shape))

    return map_tensors(copy, state)


def _local_for(piece: LocalShard, value: Tensor) -> Tensor:
    if isinstance(value, LocalShard) and value.region == piece.region:
        return value.local
    return _entries(value, piece.region, piece.local.numel()).view(piece.local.shape)


def _entries(value: Tensor, region: Region, length: int) -> Tensor:
    """A new vector on the host, with that region of `value` and then zeros."""
    vector = torch.empty(length, dtype=value.dtype, device=_HOST)
    vector[region.size :].zero_()
    if not region.size:
        return vector
    shape, target = tuple(value.shape), vector[: region.size].view(region.shape)
    if isinstance(value, LazyTensor):
        sources = value.pieces(region)
    else:
        everything = Region(tuple(((0, size),) for size in shape or (1,)))
        sources = [(everything, value.detach().cpu().reshape(everything.shape))]
    for stored, source in sources:
        copy_overlap(shape, region, target, stored, source)
    return vector
