"""Tensors without values, whose views and in-place operations become plain assignments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samestep.porting.ir.graph import Graph, Node, TensorKind
from samestep.porting.tracing.numbers import is_followed
from samestep.porting.tracing.refusal import Refusal, changes_outside

aten = torch.ops.aten
#: An operation that gives a view, its further arguments, and the view's kind.
View = tuple[Any, tuple[Any, ...], TensorKind]
_CPU = torch.device("cpu")
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


class TracedStorage:
    """Stands for a storage: what it holds now, and whether that has been changed in place."""

    __slots__ = ("is_outside", "node", "written")

    def __init__(self, node: Node, is_outside: bool = False) -> None:
        self.node, self.written, self.is_outside = node, False, is_outside


class Traced(Tensor):
    """Looks like a CPU tensor, and is a chain of `views` of a `memory`."""

    __slots__ = ("memory", "views")
    __torch_function__: Any = torch._C._disabled_torch_function_impl  # noqa: SLF001
    memory: TracedStorage
    views: tuple[View, ...]

    def __new__(cls, node: Node, stride: Any = None) -> Any:
        return cls.of(TracedStorage(node), (), stride)

    def __init__(self, node: Node, stride: Any = None) -> None:
        pass

    @classmethod
    def of(cls, memory: TracedStorage, views: tuple[View, ...], stride: Any) -> Any:
        shape, dtype = views[-1][2] if views else memory.node.kind
        tensor: Any = Tensor._make_wrapper_subclass(  # noqa: SLF001
            cls, shape, strides=stride, dtype=dtype, device=_CPU
        )
        tensor.memory, tensor.views = memory, views
        return tensor

    stands_for = Tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        reason = "keeps a tensor from one step to the next where no slot can hold it."
        raise Refusal("late-state", reason, "Keep it in `self.state`.")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return format(self, "") if torch.overrides.has_torch_function((self,)) else "<a tensor>"


def is_traced(value: object) -> bool:
    """Whether `value` is a tensor or a number that has no value."""
    return type(value) is Traced or is_followed(value)


def read(graph: Graph, tensor: Traced) -> Node:
    """What `tensor` holds now."""
    return _along(graph, tensor)[-1] if tensor.views else tensor.memory.node


def write(graph: Graph, tensor: Traced, value: Node) -> None:
    """Put `value` into `tensor`, and so into every view of its memory."""
    if not isinstance(tensor, Traced) or tensor.memory.is_outside:
        raise changes_outside("a tensor that is neither its state nor in its groups")
    value = converted(graph, value, TensorKind(tuple(tensor.shape), tensor.dtype))
    for (op, args, _), base in zip(tensor.views[::-1], _along(graph, tensor)[-2::-1], strict=True):
        if op is aten.reshape.default:
            value = graph.node(op, (value, base.kind.shape), base.kind)
        elif op is aten.permute.default:
            inverse = tuple(sorted(range(len(args[0])), key=args[0].__getitem__))
            value = graph.node(op, (value, inverse), base.kind)
        elif op in _SCATTERS:
            value = graph.node(_SCATTERS[op], (base, value, *args), base.kind)
        else:
            fix = "Compute the new tensor whole, and `copy_` it."
            raise Refusal("operation", f"writes through a view made by `{op}`.", fix)
    tensor.memory.node, tensor.memory.written = value, True


def converted(graph: Graph, node: Node, kind: TensorKind) -> Node:
    """`node`, cast and broadcast as `copy_` does."""
    if node.kind.dtype != kind.dtype:
        node = graph.node("cast", (node, kind.dtype), TensorKind(node.kind.shape, kind.dtype))
    if node.kind.shape != kind.shape:
        shrinks = len(node.kind.shape) > len(kind.shape)
        op = aten.reshape.default if shrinks else aten.expand.default
        node = graph.node(op, (node, kind.shape), kind)
    return node


def view_of(op: Any, source: Tensor, args: tuple[Any, ...], kind: TensorKind) -> tuple[View, ...]:
    """The link that a view operation adds to a chain, in one of a few forms."""
    name, order = op.overloadpacket.__name__, list(range(source.ndim))
    if name in ("t", "transpose") and source.ndim > 1:
        one, other = args or (0, 1)
        order[one], order[other] = order[other], order[one]
        return ((aten.permute.default, (tuple(order),), kind),)
    if name == "permute":
        return ((op, (tuple(order[dim] for dim in args[0]),), kind),)
    if name == "as_strided" or kind.dtype != source.dtype:
        reason = f"calls `{name}`, which depends on a memory layout that differs between devices."
        raise Refusal("operation", reason, "Use slices, `reshape` and `to`.")
    if kind.shape == source.shape and name != "unfold":
        return ()
    if name in ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"):
        return ((aten.reshape.default, (kind.shape,), kind),)
    return ((op, args, kind),)


def _along(graph: Graph, tensor: Traced) -> list[Node]:
    """The nodes of `tensor`'s storage, and then of each view in its chain."""
    nodes = [tensor.memory.node]
    for op, args, kind in tensor.views:
        nodes.append(graph.node(op, (nodes[-1], *args), kind))
    return nodes
