"""Follows a step's examples through a model, which may slice them or put time first.

Only then can an entry of a tensor get the same random number however the batch was divided.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from samestep.state.trees import tensors_in

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# These keep the order of the entries.
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}
_RESHAPES |= {"squeeze", "unsqueeze"}
# These are views, whose strides tell where an axis went.
_VIEWS = {"transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "T", "mT"}
_VIEWS |= {"__getitem__", "narrow", "select", "unbind", "chunk", "split", "tensor_split", "expand"}


class Rows(NamedTuple):
    """Says that a tensor, viewed as (outer, len(examples), -1), has an example in each row.

    Attributes:
        examples: their places in this rank's share of the batch.
    """

    outer: int
    examples: range

    def axis_in(self, shape: Sequence[int]) -> tuple[int, int] | None:
        """The axis that holds the examples, and how much of `outer` lies in that axis."""
        before = 1
        for axis, size in enumerate(shape):
            if before * size > self.outer:
                fits = self.outer % before == 0
                fits = fits and before * size % (self.outer * len(self.examples)) == 0
                return (axis, self.outer // before) if fits else None
            before *= size
        return None


#: For a tensor that comes from the batch, by a way that could not be followed.
LOST = Rows(0, range(0))


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """The block is the host's own work, which no tracer must take for part of the step."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():  # noqa: SLF001
        yield


class RowTracker:
    """Knows the `Rows` of a step's arguments, and of what is computed from them.

    Attributes:
        size: the examples that this rank has, or 0 if the step has no tensors for arguments.
    """

    def __init__(self, arguments: object) -> None:
        self._rows = WeakIdKeyDictionary()
        inputs = [it for it in tensors_in(arguments) if not it.is_nested and it.ndim and len(it)]
        # Beside the batch there may be class weights or a mask. A tie goes to the first.
        lengths = [len(it) for it in inputs if len(it) > 1 or len(inputs[0]) == 1]
        self.size = statistics.mode(lengths) if inputs else 0
        for tensor in inputs:  # any other is shared by all examples
            if len(tensor) % self.size == 0:
                self._rows[tensor] = Rows(1, range(self.size))
            elif len(tensor) > 1 and self.size % len(tensor) == 0:  # it may be shared, or not
                self._rows[tensor] = LOST

    def rows_of(self, tensor: Tensor) -> Rows | None:
        """None if it has nothing to do with the batch."""
        rows: Rows | None = self._rows.get(tensor)
        return rows

    def follow(self, name: str, func: Any, args: Any, kwargs: Any, result: object) -> None:
        """Note the rows of what a call has returned."""
        result = args[0] if name == "__setitem__" else result
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            outputs = [it for it in tensors_in(result) if not it.is_nested and it.ndim]
            inputs = list(tensors_in((args, kwargs))) if outputs else []
            sources = [it for it in inputs if it in self._rows]
            if not sources:
                if name in ("expand", "repeat") and outputs:
                    self._note_copies(inputs[0].shape, outputs[0])
                return
            source = max(sources, key=lambda it: (self._rows[it] is not LOST, it.ndim))
            rows, shapes = self._rows[source], [it.shape for it in outputs]
            if name in _RESHAPES and source is not inputs[0]:  # it only lends its shape
                found = [_by_size(rows, source.shape, shape) for shape in shapes]
            elif name in ("cat", "concat", "concatenate", "stack"):
                alike = all(self._rows[it].examples == rows.examples for it in sources)
                dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
                found = [_joined(rows, source.shape, shapes[0], dim) if alike else LOST]
            elif name in _RESHAPES or len(rows.examples) < 2:
                found = [rows] * len(outputs)
            elif name == "einsum" and isinstance(args[0], str):
                operand = next(place for place, it in enumerate(inputs) if it is source)
                found = [_by_letter(rows, source.shape, shapes[0], args[0], operand)]
            elif name in _VIEWS and len(inputs) == 1 and not _picks(name, args):
                found = _by_strides(rows, source.shape, func, args[1:], kwargs)
            else:
                found = [_by_size(rows, source.shape, shape) for shape in shapes]
                if name in RECURRENT:  # its last states have the layers first
                    found[1:] = [Rows(shape[0], rows.examples) for shape in shapes[1:]]
            for output, rows in zip(outputs, found, strict=True):
                self._rows[output] = rows

    def _note_copies(self, old: Sequence[int], copies: Tensor) -> None:
        """Such as learned queries, repeated for each example."""
        old = (1,) * (copies.ndim - len(old)) + tuple(old)
        for axis, sizes in enumerate(zip(old, copies.shape, strict=True)):
            if sizes == (1, self.size):
                self._rows[copies] = Rows(math.prod(copies.shape[:axis]), range(self.size))
                return


def _picks(name: str, args: Any) -> bool:
    """Whether it makes a copy by a list of indices, or names its tensor by a keyword."""
    if name != "__getitem__":
        return not args
    indices = args[1] if isinstance(args[1], tuple) else (args[1],)
    return not all(it is None or it is ... or isinstance(it, int | slice) for it in indices)


def _by_size(rows: Rows, old: Sequence[int], new: Sequence[int]) -> Rows:
    """Most operations leave an axis where it is, as counted from one end or the other."""
    if len(rows.examples) < 2 or old == new:
        return rows
    if (place := rows.axis_in(old)) is None:
        return LOST
    axis, within = place
    from_the_end = axis + len(new) - len(old)
    likeliest = [axis] if old[:axis] == new[:axis] else []
    for candidate in (*likeliest, from_the_end, axis, *range(len(new))):
        if 0 <= candidate < len(new) and new[candidate] == old[axis]:
            return Rows(math.prod(new[:candidate]) * within, rows.examples)
    return LOST


def _by_letter(
    rows: Rows, old: Sequence[int], new: Sequence[int], equation: str, operand: int
) -> Rows:
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or "." in equation or (place := rows.axis_in(old)) is None:
        return _by_size(rows, old, new)
    axis = result.find(operands.split(",")[operand][place[0]])
    return LOST if axis < 0 else Rows(math.prod(new[:axis]) * place[1], rows.examples)


def _joined(rows: Rows, old: Sequence[int], new: Sequence[int], dim: int) -> Rows:
    if len(rows.examples) < 2 or (place := rows.axis_in(old)) is None:
        return rows if len(rows.examples) == 1 else LOST
    (axis, within), dim = place, dim % len(new)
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
    with unseen():
        probe = torch.empty_strided(
            shape, [int(it == axis) for it in range(len(shape))], device="cpu"
        )
        views = [view for view in tensors_in(func(probe, *args, **kwargs)) if view.ndim]
    if axis is None:
        return [LOST] * len(views)
    found = []
    for view in views:
        moving = [it for it in range(view.ndim) if view.stride(it) and view.size(it) > 1]
        count, step = (view.size(moving[0]), view.stride(moving[0])) if moving else (1, 1)
        outer = math.prod(view.shape[: moving[0]]) if moving else 1
        if count == shape[axis]:
            found.append(Rows(outer * within, rows.examples))
        elif shape[axis] == len(rows.examples) and view.numel():
            found.append(Rows(outer, rows.examples[int(view.storage_offset()) :: step][:count]))
        else:
            found.append(LOST)
    return found
