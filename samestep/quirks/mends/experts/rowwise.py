"""The calls that treat each row by itself, and so may be given padded rows.

Each function gives `NotImplemented` for a call that padding could change. Wherever rows meet
other tensors, unused ones are overwritten, so that not even a NaN crosses in either direction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.quirks.mends.experts.rows import PaddedRows, Selection, with_true_rows
from samestep.utils.trees import map_tensors, tensors_in


class Call(NamedTuple):
    """A call of torch's. `name` is its function's, as in "add_", "__iadd__" or "shape"."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in((self.args, self.kwargs)))

    @property
    def rows(self) -> list[PaddedRows]:
        return [tensor for tensor in self.tensors if isinstance(tensor, PaddedRows)]

    @property
    def writes(self) -> bool:
        """Whether it changes its first argument."""
        if self.name.startswith("__"):
            return self.name in _ASSIGNMENTS
        return self.name.endswith("_") or self.kwargs.get("inplace") is True

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return (
            self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)
        )

    def run(self, replace: Callable[[Tensor], Any] | None = None) -> Any:
        """Make the call, with each tensor replaced."""
        given = self.args, self.kwargs
        args, kwargs = given if replace is None else map_tensors(replace, given)
        return self.function(*args, **kwargs)


_OPERATORS = "add sub mul truediv floordiv mod pow and or xor"
_ASSIGNMENTS = {"__setitem__", "__set__", *(f"__i{name}__" for name in f"{_OPERATORS} div".split())}
_ELEMENTWISE = (
    f"{_OPERATORS} div true_divide floor_divide remainder rsub neg abs square sqrt rsqrt exp log "
    "log1p expm1 reciprocal sin cos tanh erf sigmoid sign clamp clip clamp_min clamp_max maximum "
    "minimum addcmul addcdiv lerp where masked_fill eq ne lt le gt ge invert logical_not "
    "relu relu6 leaky_relu elu selu celu gelu silu mish softplus hardswish hardsigmoid hardtanh "
    "log_sigmoid clone"
)
_FACTS = {"dtype", "device", "requires_grad", "is_leaf", "is_floating_point", "is_cuda", "is_cpu"}
#: By name, the position of `dim` among the arguments.
_ALONG = {
    **dict.fromkeys("sum mean amax amin softmax log_softmax glu cat concat".split(), 1),  # noqa: SIM905
    **dict.fromkeys(["squeeze", "unsqueeze", "unbind", "narrow"], 1),
    **dict.fromkeys(["chunk", "split", "normalize", "norm"], 2),
}
_VIEWS = {"squeeze", "unsqueeze", "unbind", "narrow", "chunk", "split"}


def on_padded_rows(call: Call) -> Any:
    """The result of a call that has `PaddedRows` among its arguments."""
    rows = call.rows
    if not call.args or "out" in call.kwargs or len({part.selection for part in rows}) > 1:
        return NotImplemented
    name = call.name.strip("_")
    if call.name.startswith("__") and name[1:] in f"{_OPERATORS} div".split():  # such as __rmul__
        name = name[1:]
    return _BY_NAME[name](call) if name in _BY_NAME else NotImplemented


def _padded(tensor: Tensor) -> Tensor:
    return tensor.padded if isinstance(tensor, PaddedRows) else tensor


def _fact(call: Call) -> Any:
    rows = call.args[0]
    if call.name in _FACTS:
        return call.run(_padded)
    if call.name != "size":
        return rows.rank
    dim = _past_the_rows(call.argument(1, "dim"), rows.rank, rows)
    return NotImplemented if dim is None else rows.padded.shape[dim]


def _hook(call: Call) -> Any:
    """Cerebras hooks each module's output to name its scope. Other hooks may read the gradient."""
    is_vendors = getattr(call.args[1], "__module__", "").startswith("cerebras.pytorch.")
    return call.run(_padded) if is_vendors else NotImplemented


def _past_the_rows(dim: object, rank: int, rows: PaddedRows) -> int | None:
    """`dim` counted from the end, if it lies inside a row."""
    is_inside = type(dim) is int and -rank <= dim < rank and dim % rank > rows.leading
    return dim % rank - rank if is_inside else None  # type: ignore[operator]


def _mixed(call: Call) -> PaddedRows:
    """Run a call in which rows may meet other rows, and tensors that all of them share."""
    first, selection = call.rows[0], call.rows[0].selection
    grids = {part.padded.shape[: selection.ndim] for part in call.rows}
    is_summed = any(t.requires_grad for t in call.tensors if not isinstance(t, PaddedRows))
    grid = torch.broadcast_shapes(*grids)

    def operand(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, PaddedRows):
            return tensor
        if is_summed or len(grids) > 1:  # ones, since a row may be a divisor
            return selection.filled(tensor.padded.expand(*grid, *tensor.row_shape), 1)
        return tensor.padded.clone() if call.writes and tensor is call.args[0] else tensor.padded

    result = call.run(operand)
    return PaddedRows(
        selection, selection.filled(result, 1) if is_summed else result, first.leading
    )


def _elementwise(call: Call) -> Any:
    first = call.rows[0]
    if len({(part.leading, part.rank) for part in call.rows}) > 1:
        return NotImplemented
    for shared in (tensor for tensor in call.tensors if not isinstance(tensor, PaddedRows)):
        outside = shared.shape[: max(shared.ndim - len(first.row_shape), 0)]
        if len(outside) > 1 or math.prod(outside) != 1:
            return NotImplemented
    if call.name == "where" and len(call.args) + len(call.kwargs) == 1:  # that is `nonzero`
        return NotImplemented
    if not call.writes:
        return _mixed(call)
    if call.args[0] is not first or first.is_aliased:
        return NotImplemented
    first.padded, first.is_places = _mixed(call).padded, False
    return first


def _dropout(call: Call) -> Any:
    rows = call.args[0]
    if call.argument(1, "p", 0.5) == 0 or not call.argument(2, "training", True):
        return rows
    rows.padded = rows.selection.spread(rows.padded)  # so that each place has a draw of its own
    return _elementwise(call)


def _cast(call: Call) -> Any:
    rows = call.args[0]
    result = call.run(_padded)
    if not isinstance(rows, PaddedRows) or not isinstance(result, Tensor):  # it only gave its type
        return result
    if result.device != rows.padded.device:
        return NotImplemented
    is_same = result is rows.padded or call.name == "contiguous"
    return rows if is_same else PaddedRows(rows.selection, result, rows.leading)


def _layer(call: Call) -> Any:
    """A product with a matrix, or a normalization, of the last dimensions."""
    rows, second = call.args[0], call.argument(1, "normalized_shape", call.kwargs.get("weight"))
    if len(call.rows) > 1 or call.rows[0] is not rows or not rows.row_shape or second is None:
        return NotImplemented
    if isinstance(second, Tensor):
        is_inside = second.ndim <= 2
    else:
        is_inside = len(second) <= len(rows.row_shape)
    call = call._replace(function=torch.matmul) if call.name == "mm" else call
    return _mixed(call) if is_inside else NotImplemented


def _along(call: Call) -> Any:
    """A call that works along one dimension."""
    parts, position = call.rows, _ALONG.get(call.name)
    first = parts[0]
    if position is None or len(parts) < len(call.tensors):
        return NotImplemented
    if len({(part.leading, part.rank) for part in parts}) > 1:
        return NotImplemented
    given, rank = call.argument(position, "dim"), first.rank + (call.name == "unsqueeze")
    if call.name == "squeeze" and first.leading and given == 0:
        return _view(call, first.padded, first.leading - 1)
    if (dim := _past_the_rows(given, rank, first)) is None:
        return NotImplemented
    if position < len(call.args):
        inside = call._replace(args=(*call.args[:position], dim, *call.args[position + 1 :]))
    else:
        inside = call._replace(kwargs=call.kwargs | {"dim": dim})
    if call.name in _VIEWS:
        return _view(call, inside.run(_padded), first.leading)
    return _mixed(inside)


def _view(call: Call, padded: Tensor | Sequence[Tensor], leading: int) -> Any:
    base = call.rows[0]

    def view(part: Tensor, number: int | None) -> PaddedRows:
        def true() -> Tensor:
            result = call.run(with_true_rows)
            return result if number is None else result[number]

        rows = PaddedRows(base.selection, part, leading)
        rows.view_of(base, true)
        rows.is_places = base.is_places and part.numel() == base.padded.numel()
        return rows

    if isinstance(padded, Tensor):
        return view(padded, None)
    return tuple(view(part, number) for number, part in enumerate(padded))


def _reshape(call: Call) -> Any:
    """Only of each row, as in `.view(-1, width)`."""
    rows, sizes = call.args[0], call.args[1:]
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    sizes = (-1,) if call.name == "flatten" and not sizes else sizes
    if call.kwargs or len(call.tensors) > 1 or (call.name == "flatten" and len(call.args) > 1):
        return NotImplemented
    if sizes[:1] != (-1,) or math.prod(sizes[1:]) != math.prod(rows.row_shape):
        return NotImplemented
    grid = rows.padded.shape[: rows.selection.ndim]
    return _view(call, rows.padded.reshape((*grid, *sizes[1:])), 0)


def _is_basic(index: object) -> bool:
    return index is None or index is ... or type(index) in (int, slice)


def _getitem(call: Call) -> Any:
    source, index = call.args
    index = index if isinstance(index, tuple) else (index,)
    if not isinstance(source, PaddedRows):
        return _gather(source, index, call.rows[0].selection)
    if source.leading or not index or not all(map(_is_basic, index)):
        return NotImplemented
    if index[0] == slice(None):
        if len(index) == 1:
            return source
        return _view(call, source.padded[(slice(None),) * source.selection.ndim + index[1:]], 0)
    if index[0] is ... and sum(part is not None for part in index[1:]) < source.rank:
        return _view(call, source.padded[index], 0)
    return NotImplemented


def _is_positions(index: object) -> bool:
    return (
        isinstance(index, PaddedRows)
        and index.rank == 1
        and index.padded.dtype in (torch.long, torch.int)
    )


def _gather(source: Tensor, index: tuple[Any, ...], selection: Selection) -> Any:
    """`source[rows]`, `source[None, rows]`, `source[rows, 2, None]` and the like."""
    leading = next(number for number, part in enumerate(index) if part is not None)
    index = index[leading:]
    last = max(number for number, part in enumerate(index) if isinstance(part, PaddedRows))
    if not all(_is_positions(part) or type(part) is int for part in index[: last + 1]):
        return NotImplemented
    if not all(map(_is_basic, index[last + 1 :])):
        return NotImplemented
    # Integers, slices and new dimensions come first, as they do in torch.
    source = source[tuple(slice(None) if isinstance(part, PaddedRows) else part for part in index)]
    positions = torch.broadcast_tensors(
        *(part.padded for part in index if isinstance(part, PaddedRows))
    )
    taken = source[tuple(selection.filled(part, 0) for part in positions)]
    return PaddedRows(selection, selection.filled(taken, 1), leading)


def _index_select(call: Call) -> Any:
    source, index = call.args[0], call.argument(2, "index")
    if isinstance(source, PaddedRows) or call.argument(1, "dim") != 0:
        return NotImplemented
    return _gather(source, (index,), index.selection)


def _index_add(call: Call) -> Any:
    target, index, rows = call.args[0], call.argument(2, "index"), call.argument(3, "source")
    if isinstance(target, PaddedRows) or call.argument(1, "dim") != 0 or not _is_positions(index):
        return NotImplemented
    if not isinstance(rows, PaddedRows) or rows.leading or rows.row_shape != target.shape[1:]:
        return NotImplemented
    selection = rows.selection
    values = selection.filled(selection.spread(rows.padded), 0)
    if repeats := [dim for dim in range(selection.ndim) if index.padded.shape[dim] == 1]:
        values = values.sum(repeats, keepdim=True).to(values.dtype)
    positions = selection.filled(index.padded, 0).flatten()
    options = {key: value for key, value in call.kwargs.items() if key == "alpha"}
    return call.function(target, 0, positions, values.flatten(0, selection.ndim - 1), **options)


def _setitem(call: Call) -> Any:
    target, index, rows = call.args
    index = index if isinstance(index, tuple) else (index,)
    while index and (index[-1] is ... or (type(index[-1]) is slice and index[-1] == slice(None))):
        index = index[:-1]
    if (
        isinstance(target, PaddedRows)
        or not isinstance(rows, PaddedRows)
        or not all(map(_is_positions, index))
    ):
        return NotImplemented
    if not index or rows.leading or rows.row_shape != target.shape[len(index) :]:
        return NotImplemented
    selection = rows.selection
    places = [selection.filled(selection.spread(part.padded), 0) for part in index]
    # Unused rows go to one more row of the target, which is then dropped.
    first = torch.where(places[0] < 0, places[0] + len(target), places[0])
    places[0] = selection.filled(first, len(target))
    values = selection.filled(selection.spread(rows.padded), 0)
    longer = torch.cat([target, target[:1]])
    target.copy_(longer.index_put(tuple(places), values)[:-1])
    return None


def assign_by_mask(target: Tensor, selection: Selection, rows: PaddedRows) -> Any:
    """`target[mask] = rows`. They may be of another mask, with as many true places."""
    mask, source = selection.mask, rows.selection
    if rows.leading or rows.row_shape != target.shape[mask.ndim :]:
        return NotImplemented
    # A wafer narrows the results of products by itself, so torch would have found no fault.
    if rows.padded.dtype != target.dtype and target.device.type != "lazy":
        return NotImplemented
    values = source.filled(source.spread(rows.padded), 0).to(target.dtype)
    if source is not selection:
        values = values.flatten(0, source.ndim - 1)
        counts = source.mask.flatten().int().cumsum(0)
        wanted = mask.flatten().int().cumsum(0).minimum(counts[-1])  # one row serves all places
        values = values[torch.searchsorted(counts, wanted)].reshape(target.shape)
    chosen = mask.reshape(*mask.shape, *[1] * len(rows.row_shape)).expand(target.shape)
    target.copy_(torch.where(chosen, values, target))
    return None


_BY_NAME: dict[str, Callable[[Call], Any]] = {
    name: function
    for names, function in {
        _ELEMENTWISE: _elementwise,
        " ".join([*_FACTS, "ndim dim size"]): _fact,
        " ".join(_ALONG): _along,
        "to type type_as float bfloat16 half long int bool contiguous": _cast,
        "linear matmul mm layer_norm rms_norm": _layer,
        "view reshape flatten": _reshape,
        "dropout": _dropout,
        "register_hook": _hook,
        "getitem": _getitem,
        "setitem": _setitem,
        "index_select": _index_select,
        "index_add": _index_add,
    }.items()
    for name in names.split()
}
