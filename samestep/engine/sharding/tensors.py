"""`GatherOnUse`, a tensor that looks whole to a rule though each rank holds only its shard.

A pointwise operation runs on the shard, and a reduction exchanges one number a rank. Anything else
gathers the tensor first, so every operation gives the result that it would on one rank.
DTensor does this too, but only over torch.distributed, and only along a dimension.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.distributed.collectives import Group
from samestep.engine.precision import norm
from samestep.state.flat_sharding import FlatSharding, joined
from samestep.utils.ops import named_arguments
from samestep.utils.torch_internals import functionalization, wrapper_tensor
from samestep.utils.trees import map_tensors, tensors_in

aten = torch.ops.aten

_RESHAPES = {aten.view.default, aten._unsafe_view.default}  # noqa: SLF001
_ALIASES = {aten.detach.default, aten.alias.default}
_FACTORIES = {aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros}
# These are pointwise, but not every torch tags them so.
_UNTAGGED = {
    *(aten._to_copy, aten.clone, aten.copy_, aten.fill_, aten.zero_),  # noqa: SLF001
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like),
    *(aten.where.self, aten.rsub, aten.masked_fill, aten.masked_fill_),
}
_NOT_POINTWISE = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
# Reductions that can be applied to the shards' results, each with its identity for padding.
_REDUCTIONS: dict[Any, tuple[Callable[[Tensor], Tensor], float]] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], (torch.sum, 0)),
    **dict.fromkeys([aten.mean.default, aten.mean.dim], (torch.sum, 0)),
    **dict.fromkeys([aten.max.default, aten.amax.default], (torch.max, -math.inf)),
    **dict.fromkeys([aten.min.default, aten.amin.default], (torch.min, math.inf)),
    aten.linalg_vector_norm.default: (norm, 0),
}


class ShardWrapper:
    """Makes one rank's `GatherOnUse` tensors."""

    def __init__(self, group: Group, sharding: FlatSharding) -> None:
        self.group, self.sharding = group, sharding
        self._cls = GatherOnUse if sharding.index is None else _RecordedGatherOnUse
        self.gathered: list[_Elements] = []
        self._persistent: dict[int, GatherOnUse] = {}

    def temporary(self, shard: Tensor, shape: Sequence[int]) -> GatherOnUse:
        """The whole of `shape`, of which this rank has `shard`."""
        return self._cls(_Elements(self, shard, math.prod(shape), persistent=False), shape)

    def persistent(self, shard: Tensor, shape: Sequence[int]) -> GatherOnUse:
        """The same, where `shard` must hold whatever is written, by the next `reshard`."""
        if id(shard) not in self._persistent:
            elements = _Elements(self, shard, math.prod(shape), persistent=True)
            self._persistent[id(shard)] = self._cls(elements, shape)
        return self._persistent[id(shard)]

    def forget(self) -> None:
        """Drop the persistent tensors, since their shards may have been replaced."""
        self._persistent = {}

    def reshard(self) -> None:
        """Write the persistent tensors that were gathered back into their shards."""
        while self.gathered:
            elements = self.gathered.pop()
            elements.shard.copy_(self.sharding.part(elements.whole))
            elements.whole = None

    def shard(self, tensor: Any) -> Tensor:
        """This rank's shard of a `GatherOnUse`, or of a tensor that it has whole."""
        return tensor.elements.shard if _is_sharded(tensor) else self.sharding.part(whole(tensor))


class _Elements:
    """What a `GatherOnUse` shares with its reshapes. Once it is gathered, only `whole` counts."""

    def __init__(self, wrapper: ShardWrapper, shard: Tensor, count: int, persistent: bool) -> None:
        self.wrapper, self.shard, self.count, self._persistent = wrapper, shard, count, persistent
        self.whole: Any = None

    def gather(self) -> Tensor:
        if self.whole is None:
            shards = self.wrapper.group.all_gather(self.shard, name="a tensor that a step needs")
            self.whole = joined(shards, (self.count,))
            if self._persistent:
                self.wrapper.gathered.append(self)
        return self.whole


class GatherOnUse(Tensor):
    """Every rank must do the same to it, since any operation may be a collective."""

    elements: _Elements
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def __new__(cls, elements: _Elements, shape: Sequence[int]) -> GatherOnUse:
        tensor = wrapper_tensor(cls, shape, elements.shard)
        tensor.elements = elements
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatherOnUse(shape={tuple(self.shape)}, shard={self.elements.shard!r})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})


class _RecordedGatherOnUse(GatherOnUse):
    """XLA functionalizes an operation before a subclass sees it, but not what the subclass calls.

    Views would lose their link to their bases, so this class functionalizes after it dispatches.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with functionalization(False), _FunctionalizedWithin():
            return GatherOnUse.__torch_function__(func, types, args, kwargs or {})


class _FunctionalizedWithin(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with functionalization(True):
            return _dispatch(op, args, kwargs or {})


def _dispatch(op: Any, args: Any, kwargs: Any) -> Any:
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], GatherOnUse):
        raise RuntimeError(
            f"With shard_state, {op} cannot change a tensor's shape in place. Use the "
            "operation without the underscore."
        )
    for on_shards in (_pointwise, _reduced, _by_shape_alone):
        if (result := on_shards(op, args, kwargs)) is not None:
            return result
    return op(*map_tensors(whole, args), **map_tensors(whole, kwargs))


def whole(tensor: Tensor) -> Tensor:
    """An ordinary tensor. For a `GatherOnUse` this is a collective."""
    if not isinstance(tensor, GatherOnUse):
        return tensor
    return tensor.elements.gather().view(tensor.shape)


def _is_sharded(tensor: object) -> Any:
    return isinstance(tensor, GatherOnUse) and tensor.elements.whole is None


def _pointwise(op: Any, args: Any, kwargs: Any) -> Any:
    known = torch.Tag.pointwise in op.tags or not _UNTAGGED.isdisjoint((op, op.overloadpacket))
    if not known or not _NOT_POINTWISE.isdisjoint(op.tags) or torch.Tag.generated in op.tags:
        return None
    tensors = list(tensors_in((args, kwargs)))
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    count, in_place = math.prod(shape), op.overloadpacket.__name__.endswith("_")
    candidates: list[Any] = tensors[:1] if in_place else tensors
    lead = next((t for t in candidates if _is_sharded(t) and t.numel() == count), None)
    # A shard has a dimension, and so would change how a 0-dim tensor's dtype is promoted.
    if lead is None or lead.ndim == 0 or "out" in kwargs:
        return None
    if (kwargs.get("device") or lead.device) != lead.device:
        return None
    wrapper: ShardWrapper = lead.elements.wrapper

    def local(tensor: Tensor) -> Tensor:
        if tensor.ndim == 0:
            return whole(tensor)
        return wrapper.shard(tensor if tensor.numel() == count else whole(tensor).expand(shape))

    keywords = {name: value for name, value in kwargs.items() if name != "memory_format"}
    result = op(*map_tensors(local, args), **map_tensors(local, keywords))
    return lead if in_place else map_tensors(lambda shard: wrapper.temporary(shard, shape), result)


def _reduced(op: Any, args: Any, kwargs: Any) -> Any:
    if op is aten.dot.default:
        return _dispatch(aten.sum.default, [_dispatch(aten.mul.Tensor, args, {})], {})
    if op not in _REDUCTIONS or not _is_sharded(tensor := args[0]):
        return None
    given, elements = named_arguments(op, args, kwargs), tensor.elements
    dims, order = given.get("dim") or range(tensor.ndim), given.get("ord", 2)
    exact = tensor.dtype in (torch.float32, torch.float64) and given.get("dtype") is None
    if len(dims) < tensor.ndim or not exact or order <= 0:
        return None
    reduce, identity = _REDUCTIONS[op]
    if order != 2:
        reduce = partial(torch.linalg.vector_norm, ord=order)
    local = reduce(elements.wrapper.sharding.with_padding(elements.shard, elements.count, identity))
    result = reduce(elements.wrapper.group.all_gather(local, name=op.overloadpacket.__name__))
    if op.overloadpacket is aten.mean:
        result = result / elements.count
    return result.view((1,) * tensor.ndim) if given.get("keepdim") else result


def _by_shape_alone(op: Any, args: Any, kwargs: Any) -> Any:
    if not (args and isinstance(tensor := args[0], GatherOnUse)):
        return None
    if op in _ALIASES:
        return type(tensor)(tensor.elements, tensor.shape)
    if op in _RESHAPES:
        shape = torch.empty(tensor.shape, device="meta").view(args[1]).shape
        return type(tensor)(tensor.elements, shape)
    is_factory = op.overloadpacket in _FACTORIES
    return op(tensor.elements.shard, *args[1:], **kwargs) if is_factory else None
