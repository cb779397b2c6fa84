"""A tensor that looks whole to a rule, though each rank holds only its part.

What treats entries alike runs on the part, and a reduction exchanges one number a rank. Anything
else gathers the tensor first, so no operation gives another result than it would on one rank.
DTensor does this too, but only over torch.distributed, and only along a dimension.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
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
# These treat entries alike, but not every torch tags them so.
_UNTAGGED = {
    *(aten._to_copy, aten.clone, aten.copy_, aten.fill_, aten.zero_),  # noqa: SLF001
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like),
    *(aten.where.self, aten.rsub, aten.masked_fill, aten.masked_fill_),
}
_NOT_BY_ENTRY = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
# Each gives the same for a tensor as for its parts' results. The number is one that it ignores.
_REDUCTIONS: dict[Any, tuple[Callable[[Tensor], Tensor], float]] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], (torch.sum, 0)),
    **dict.fromkeys([aten.mean.default, aten.mean.dim], (torch.sum, 0)),
    **dict.fromkeys([aten.max.default, aten.amax.default], (torch.max, -math.inf)),
    **dict.fromkeys([aten.min.default, aten.amin.default], (torch.min, math.inf)),
    aten.linalg_vector_norm.default: (norm, 0),
}


class ShardWrapper:
    """Makes one rank's `GatherOnUse` tensors."""

    def __init__(self, group: Group, division: FlatSharding) -> None:
        self.group, self.division = group, division
        self._kind = GatherOnUse if division.index is None else _RecordedSplit
        self.gathered: list[_Elements] = []
        self._lasting: dict[int, GatherOnUse] = {}

    def temporary(self, part: Tensor, shape: Sequence[int]) -> GatherOnUse:
        """The whole of `shape`, of which this rank has `part`."""
        return self._kind(_Elements(self, part, math.prod(shape), lasting=False), shape)

    def lasting(self, part: Tensor, shape: Sequence[int]) -> GatherOnUse:
        """The same, where `part` must hold whatever is written, by the next `settle`."""
        if id(part) not in self._lasting:
            self._lasting[id(part)] = self._kind(
                _Elements(self, part, math.prod(shape), True), shape
            )
        return self._lasting[id(part)]

    def forget(self) -> None:
        """Let go of the lasting tensors, since others may have taken their place."""
        self._lasting = {}

    def settle(self) -> None:
        """Have lasting tensors that were gathered go back to their parts."""
        while self.gathered:
            entries = self.gathered.pop()
            entries.part.copy_(self.division.part(entries.whole))
            entries.whole = None

    def part(self, tensor: Any) -> Tensor:
        """This rank's part of a `GatherOnUse`, or of a tensor that it has whole."""
        return tensor.entries.part if _is_apart(tensor) else self.division.part(whole(tensor))


class _Elements:
    """What a `GatherOnUse` shares with its reshapes. Once it is gathered, only `whole` counts."""

    def __init__(self, splitter: ShardWrapper, part: Tensor, count: int, lasting: bool) -> None:
        self.splitter, self.part, self.count, self._lasting = splitter, part, count, lasting
        self.whole: Any = None

    def gather(self) -> Tensor:
        if self.whole is None:
            parts = self.splitter.group.all_gather(self.part, name="a tensor that a step needs")
            self.whole = joined(parts, (self.count,))
            if self._lasting:
                self.splitter.gathered.append(self)
        flat: Tensor = self.whole
        return flat


class GatherOnUse(Tensor):
    """Every rank must do the same to it, since any operation may be a collective."""

    entries: _Elements
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def __new__(cls, entries: _Elements, shape: Sequence[int]) -> GatherOnUse:
        split = wrapper_tensor(cls, shape, entries.part)
        split.entries = entries
        return split

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Split(shape={tuple(self.shape)}, part={self.entries.part!r})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})


class _RecordedSplit(GatherOnUse):
    """XLA functionalizes an operation before a subclass sees it, and after that no longer.

    Views would part from their bases, so this has it happen the other way round.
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
    for on_parts in (_entry_by_entry, _reduced, _by_shape_alone):
        if (result := on_parts(op, args, kwargs)) is not None:
            return result
    return op(*map_tensors(whole, args), **map_tensors(whole, kwargs))


def whole(tensor: Tensor) -> Tensor:
    """An ordinary tensor. For a `GatherOnUse` this is a collective."""
    return tensor.entries.gather().view(tensor.shape) if isinstance(tensor, GatherOnUse) else tensor


def _is_apart(tensor: object) -> Any:
    return isinstance(tensor, GatherOnUse) and tensor.entries.whole is None


def _entry_by_entry(op: Any, args: Any, kwargs: Any) -> Any:
    alike = torch.Tag.pointwise in op.tags or not _UNTAGGED.isdisjoint((op, op.overloadpacket))
    if not alike or not _NOT_BY_ENTRY.isdisjoint(op.tags) or torch.Tag.generated in op.tags:
        return None
    tensors = list(tensors_in((args, kwargs)))
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    count, in_place = math.prod(shape), op.overloadpacket.__name__.endswith("_")
    candidates: list[Any] = tensors[:1] if in_place else tensors
    lead = next((it for it in candidates if _is_apart(it) and it.numel() == count), None)
    # A part has a dimension, and so would change how a 0-dim tensor's dtype is promoted.
    if lead is None or lead.ndim == 0 or "out" in kwargs:
        return None
    if (kwargs.get("device") or lead.device) != lead.device:
        return None
    splitter: ShardWrapper = lead.entries.splitter

    def local(tensor: Tensor) -> Tensor:
        if tensor.ndim == 0:
            return whole(tensor)
        return splitter.part(tensor if tensor.numel() == count else whole(tensor).expand(shape))

    keywords = {name: it for name, it in kwargs.items() if name != "memory_format"}
    result = op(*map_tensors(local, args), **map_tensors(local, keywords))
    return lead if in_place else map_tensors(lambda it: splitter.temporary(it, shape), result)


def _reduced(op: Any, args: Any, kwargs: Any) -> Any:
    if op is aten.dot.default:
        return _dispatch(aten.sum.default, [_dispatch(aten.mul.Tensor, args, {})], {})
    if op not in _REDUCTIONS or not _is_apart(tensor := args[0]):
        return None
    given, entries = named_arguments(op, args, kwargs), tensor.entries
    dims, order = given.get("dim") or range(tensor.ndim), given.get("ord", 2)
    exact = tensor.dtype in (torch.float32, torch.float64) and given.get("dtype") is None
    if len(dims) < tensor.ndim or not exact or order <= 0:
        return None
    reduce, ignored = _REDUCTIONS[op]
    if order != 2:
        reduce = lambda it: torch.linalg.vector_norm(it, order)  # noqa: E731
    mine = reduce(entries.splitter.division.with_padding(entries.part, entries.count, ignored))
    result = reduce(entries.splitter.group.all_gather(mine, name=op.overloadpacket.__name__))
    if op.overloadpacket is aten.mean:
        result = result / entries.count
    return result.view((1,) * tensor.ndim) if given.get("keepdim") else result


def _by_shape_alone(op: Any, args: Any, kwargs: Any) -> Any:
    if not (args and isinstance(tensor := args[0], GatherOnUse)):
        return None
    if op in _ALIASES:
        return type(tensor)(tensor.entries, tensor.shape)
    if op in _RESHAPES:
        return type(tensor)(
            tensor.entries, torch.empty(tensor.shape, device="meta").view(args[1]).shape
        )
    return op(tensor.entries.part, *args[1:], **kwargs) if op.overloadpacket in _FACTORIES else None
