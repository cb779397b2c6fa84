"""Follows a step's examples through a model, which may slice them or put time first.

Only then can an element of a tensor get the same random number however the batch was divided.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from samestep.quirks.mends.detours import unseen
from samestep.utils.trees import leaves, map_tensors, tensors_in

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# These keep the order of the elements.
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}
_RESHAPES |= {"squeeze", "unsqueeze", "to", "cpu", "cuda", "type", "type_as"}
# These are views, whose strides tell where an axis went.
_VIEWS = {"transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "T", "mT"}
_VIEWS |= {"__getitem__", "narrow", "select", "unbind", "chunk", "split", "tensor_split", "expand"}
_GROWTH = 1009  # a factor for the examples' axis: a prime, so that no other has the new length
_MAX_TRIES = 81


class Rows(NamedTuple):
    """Says that a tensor, viewed as (outer, len(examples), -1), has an example in each row.

    Attributes:
        examples: their indices in this rank's share of the batch.
    """

    outer: int
    examples: range

    def axis_in(self, shape: Sequence[int]) -> tuple[int, int] | None:
        """The axis that holds the examples, and how much of `outer` lies in that axis."""
        before = 1
        for axis, size in enumerate(shape):
            if before * size > self.outer:
                fits = bool(self.examples) and self.outer % before == 0
                fits = fits and before * size % (self.outer * len(self.examples)) == 0
                return (axis, self.outer // before) if fits else None
            before *= size
        return None


#: For a tensor that comes from the batch, but whose examples could not be followed.
LOST = Rows(0, range(0))


class Trail(NamedTuple):
    """What is known of a tensor.

    Attributes:
        rows: None if it was not computed from the batch.
        is_sure: False where that is only the likeliest reading of its shape.
    """

    rows: Rows | None
    is_sure: bool


_Inputs = list[tuple[Tensor, Trail]]
_observations: dict[object, list[int] | None] = {}
_lost = WeakIdKeyDictionary()


def mark_lost(tensors: Sequence[Tensor]) -> None:
    """Mark the tensors of a batch whose first axis is known not to be its examples."""
    _lost.update(dict.fromkeys(tensors))


def cloned(tensor: Tensor) -> Tensor:
    """A copy of a batch's tensor, which keeps its mark from `mark_lost`."""
    copy = tensor.clone()
    mark_lost([copy] if tensor in _lost else [])
    return copy


class RowTracker:
    """Knows the `Trail` of a step's arguments, and of what is computed in the step.

    Attributes:
        size: the examples that this rank has, or 0 if the step has no tensors for arguments.
    """

    def __init__(self, arguments: object) -> None:
        self._trails = WeakIdKeyDictionary()
        inputs = [tensor for tensor in _with_axes(arguments) if len(tensor) and tensor not in _lost]
        # Beside the batch there may be class weights or a mask. A tie goes to the first.
        lengths = [len(tensor) for tensor in inputs if len(tensor) > 1 or len(inputs[0]) == 1]
        self.size = statistics.mode(lengths) if inputs else 0
        self._counts = {self.size} - {0}  # of the examples in the batch, and in its micro-batches
        # Until the step's Python has read those counts, no shape that it gives can depend on them.
        self._size_was_read = any(type(leaf) is int for _, leaf in leaves(arguments))
        for tensor in inputs:
            rows = LOST if len(tensor) > 1 and self.size % len(tensor) == 0 else None
            rows = Rows(1, range(self.size)) if len(tensor) % self.size == 0 else rows
            # Where lengths differ, a vector may be class weights that were taken for the batch.
            is_sure = len(tensor) == self.size and (tensor.ndim > 1 or len(set(lengths)) == 1)
            self._trails[tensor] = Trail(rows, is_sure)

    def trail_of(self, tensor: Tensor) -> Trail:
        trail: Trail | None = Trail(LOST, False) if tensor in _lost else self._trails.get(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        return trail or Trail(None, is_parameter or not self._batch_like_sizes(tensor))

    def _batch_like_sizes(self, tensor: Tensor) -> set[int]:
        """The lengths of its axes that could have been made from the number of examples."""
        return {size for size in tensor.shape for count in self._counts if size % count == 0}

    def follow(self, name: str, func: Any, args: Any, kwargs: Any, result: object) -> None:
        """Record the trails of what a call has returned."""
        result = args[0] if name == "__setitem__" else result
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            if name in ("shape", "size", "__len__", "numel", "nelement"):
                known = (self.trail_of(x) for x in _with_axes(args))
                self._size_was_read |= any(trail != (None, True) for trail in known)
            if not (outputs := _with_axes(result)):
                return
            inputs = [(tensor, self.trail_of(tensor)) for tensor in _with_axes((args, kwargs))]
            if any(trail.rows for _, trail in inputs):
                trails = _from_the_batch(name, (func, args, kwargs), inputs, outputs)
            else:
                trails = [self._from_elsewhere(name, inputs, output) for output in outputs]
            for output, trail in zip(outputs, trails, strict=True):
                self._trails[output] = trail
                if trail.rows and trail.rows.examples:
                    self._counts.add(len(trail.rows.examples))

    def _from_elsewhere(self, name: str, inputs: _Inputs, output: Tensor) -> Trail:
        """All ranks have the same tensor, unless one of its lengths came from the batch's."""
        if name in ("expand", "repeat"):  # such as learned queries, for each example
            old = inputs[0][0].shape if inputs else ()
            sizes = zip((1,) * (output.ndim - len(old)) + tuple(old), output.shape, strict=True)
            if axes := [axis for axis, pair in enumerate(sizes) if pair == (1, self.size)]:
                rows = Rows(math.prod(output.shape[: axes[0]]), range(self.size))
                return Trail(rows, len(axes) == 1 or self.size == 1)
        elif name in _RESHAPES | _VIEWS and len(inputs) == 1:
            return inputs[0][1]
        new = self._batch_like_sizes(output) - {size for x, _ in inputs for size in x.shape}
        is_sure = all(trail.is_sure for _, trail in inputs)
        return Trail(None, is_sure and not (new and self._size_was_read))


def _with_axes(value: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if not tensor.is_nested and tensor.ndim]


def _from_the_batch(name: str, call: Any, inputs: _Inputs, outputs: list[Tensor]) -> list[Trail]:
    sources = [(tensor, trail.rows, trail.is_sure) for tensor, trail in inputs if trail.rows]
    source, rows, is_sure = max(sources, key=lambda s: (s[1] is not LOST, s[0].ndim, s[2]))
    (func, args, kwargs), shapes = call, [output.shape for output in outputs]
    if name in ("cat", "concat", "concatenate", "stack"):
        alike = all(other.examples == rows.examples for _, other, _ in sources)
        dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
        found = [_joined(rows, source.shape, shapes[0], dim) if alike else LOST]
        axis, _ = rows.axis_in(source.shape) or (0, 0)
        is_sure &= len({x.shape[axis : axis + 1] for x, _ in inputs if x.numel()}) == 1
    elif (name in _RESHAPES and source is inputs[0][0]) or len(rows.examples) < 2:
        found = [rows] * len(outputs)
    elif name in _VIEWS and len(inputs) == 1 and _is_basic_view(name, args):
        found = _by_strides(rows, source.shape, func, args[1:], kwargs)
    elif (location := rows.axis_in(source.shape)) is None:
        found, is_sure = [rows if shape == source.shape else LOST for shape in shapes], False
    else:
        found = [_by_size(rows, location, source.shape, shape) for shape in shapes]
        size = source.shape[location[0]]
        is_ambiguous = any(shape.count(size) > 1 for shape in shapes)
        if name in RECURRENT:  # its last states have the layers first
            found[1:] = [Rows(shape[0], rows.examples) for shape in shapes[1:]]
        elif name.startswith("new_"):  # its shape is given in numbers
            is_sure &= shapes[0] == source.shape or not is_ambiguous
        elif is_ambiguous or any(x.shape.count(size) > bool(trail.rows) for x, trail in inputs):
            if (outers := _observed(call, source, location[0])) is None:
                is_sure = False
            else:
                found = [Rows(outer * location[1], rows.examples) for outer in outers]
    return [Trail(rows, is_sure) for rows in found]


def _observed(call: Any, source: Tensor, axis: int) -> list[int] | None:
    """For each result, the product of the axes before the one that grows with `source`'s `axis`."""
    key = call[0], axis, repr(map_tensors(lambda x: (x.shape, x.dtype, x is source), call[1:]))
    if key not in _observations:
        if len(_observations) > 10_000:
            _observations.clear()
        _observations[key] = _with_more_examples(call, source, axis)
    return _observations.get(key)


def _with_more_examples(call: Any, source: Tensor, axis: int) -> Any:
    """Repeat the call on meta tensors. Other operands may have to grow too, so try each way."""
    (func, args, kwargs), size, operands = call, source.shape[axis], list(tensors_in(call))
    choices: list[list[int | None]] = [
        [axis] if x is source else [None, *(n for n in range(x.ndim) if x.shape[n] == size)]
        for x in operands
    ]
    kwargs = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
    for axes in itertools.islice(itertools.product(*choices), _MAX_TRIES):
        with unseen(), contextlib.suppress(Exception):  # the operands do not fit, or need values
            grown = functools.partial(_grown, dict(zip(map(id, operands), axes, strict=True)))
            listed, named = map_tensors(grown, (args, kwargs))
            result = func(*listed, **named)
            shapes = [x.shape for x in _with_axes(listed[0] if result is None else result)]
            if any(shape.count(size * _GROWTH) != 1 for shape in shapes):
                return None
            return [math.prod(shape[: shape.index(size * _GROWTH)]) for shape in shapes]
    return None


def _grown(axes: dict[int, int | None], x: Tensor) -> Tensor:
    shape = [size * _GROWTH if n == axes[id(x)] else size for n, size in enumerate(x.shape)]
    dtype = torch.float32 if x.is_floating_point() else x.dtype  # autocast does not reach it
    return torch.empty(shape, dtype=dtype, device="meta")


def _is_basic_view(name: str, args: Any) -> bool:
    """False if it makes a copy by a list of indices, or names its tensor by a keyword."""
    if name != "__getitem__":
        return bool(args)
    indices = args[1] if isinstance(args[1], tuple) else (args[1],)
    return all(isinstance(index, int | slice | EllipsisType | None) for index in indices)


def _by_size(rows: Rows, location: tuple[int, int], old: Sequence[int], new: Sequence[int]) -> Rows:
    """Most operations leave an axis where it is, as counted from one end or the other."""
    axis, within = location
    from_the_end = axis + len(new) - len(old)
    likeliest = [axis] if old[:axis] == new[:axis] else []
    for candidate in (*likeliest, from_the_end, axis, *range(len(new))):
        if 0 <= candidate < len(new) and new[candidate] == old[axis]:
            return Rows(math.prod(new[:candidate]) * within, rows.examples)
    return LOST


def _joined(rows: Rows, old: Sequence[int], new: Sequence[int], dim: int) -> Rows:
    if len(rows.examples) < 2 or (location := rows.axis_in(old)) is None:
        return rows if len(rows.examples) == 1 else LOST
    (axis, within), dim = location, dim % len(new)
    if len(new) > len(old):  # stacked
        axis += dim <= axis
    elif dim == axis:  # the same examples again, such as a second view of each
        copies, left_over = divmod(new[axis], old[axis])
        if left_over:
            return LOST
        within *= copies
    return Rows(math.prod(new[:axis]) * within, rows.examples)


def _by_strides(rows: Rows, shape: Sequence[int], func: Any, args: Any, kwargs: Any) -> list[Rows]:
    """Take the same view of a tensor whose memory runs along the examples' axis alone."""
    axis, within = rows.axis_in(shape) or (None, 0)
    strides = [int(dim == axis) for dim in range(len(shape))]
    with unseen():
        probe = torch.empty_strided(shape, strides, device="cpu")
        views = [view for view in tensors_in(func(probe, *args, **kwargs)) if view.ndim]
    if axis is None:
        return [LOST] * len(views)
    found = []
    for view in views:
        moving = [dim for dim in range(view.ndim) if view.stride(dim) and view.size(dim) > 1]
        count, step = (view.size(moving[0]), view.stride(moving[0])) if moving else (1, 1)
        outer = math.prod(view.shape[: moving[0]]) if moving else 1
        if count == shape[axis]:
            found.append(Rows(outer * within, rows.examples))
        elif shape[axis] == len(rows.examples) and view.numel():
            found.append(Rows(outer, rows.examples[int(view.storage_offset()) :: step][:count]))
        else:
            found.append(LOST)
    return found
