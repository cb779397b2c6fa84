"""Follows `x[mask] = f(y[mask])`, whose shapes depend on values, as `where(mask, f(y), x)`.

What a mask selects is a "masked" node in the whole tensor's shape. It passes through pointwise
operations, and must end in an assignment under the same mask.
"""

from __future__ import annotations

from typing import Any

import torch

from samestep.porting.ir.graph import Graph, Node, TensorKind, substituted
from samestep.porting.tracing.refusal import Refusal
from samestep.porting.tracing.tensors import aten, converted


def dynamic_shape(name: str) -> Refusal:
    fix = "Keep the shape fixed: mask with `torch.where`, or use `topk` with a fixed k."
    reason = f"calls `{name}` with a shape that depends on values."
    return Refusal("dynamic-shape", reason, fix)


def through_masks(graph: Graph, name: str, args: Any) -> Node | None:
    """The result of indexing by a mask, or of assigning under one. None for all else."""
    indices: Any = args[1] if name in ("index", "index_put") else ()
    if not any(index is not None and index.kind.dtype == torch.bool for index in indices):
        return None
    whole, mask = args[0], indices[0]
    if name == "index":
        if len(indices) > 1 or mask.kind.shape != whole.kind.shape:
            raise dynamic_shape(name)
        return graph.node("masked", (whole, mask), whole.kind)
    value = args[2]
    if len(indices) > 1 or any(args[3:]):
        raise dynamic_shape(name)
    if value.op == "masked" and value.args[1] is mask:
        value = value.args[0]
    elif value.op == "masked" or max(value.kind.shape, default=1) > 1:
        raise dynamic_shape(name)
    shape = (*mask.kind.shape, *[1] * (len(whole.kind.shape) - len(mask.kind.shape)))
    if shape != mask.kind.shape:
        mask = graph.node(aten.reshape.default, (mask, shape), TensorKind(shape, torch.bool))
    value = converted(graph, value, TensorKind(value.kind.shape, whole.kind.dtype))
    return graph.node(aten.where.self, (mask, value, whole), whole.kind)


def applied(graph: Graph, op: Any, args: Any, kind: TensorKind, kwargs: Any) -> Node:
    """An operation's node, which is masked if any of its inputs is."""
    node = graph.node(op, args, kind, kwargs)
    masks = {arg.args[1] for arg in node.inputs if arg.op == "masked"}
    if not masks:
        return node
    aligned = all(arg.op == "masked" or arg.is_scalar for arg in node.inputs)
    if len(masks) > 1 or not aligned or torch.Tag.pointwise not in op.tags:
        raise dynamic_shape(op.overloadpacket.__name__)
    unmasked = {arg: arg.args[0] if arg.op == "masked" else arg for arg in node.inputs}
    args, kwargs = substituted((args, kwargs), unmasked.get)
    return graph.node("masked", (graph.node(op, args, kind, kwargs), *masks), kind)
