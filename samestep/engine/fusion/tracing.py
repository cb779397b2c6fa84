"""Turns a rule into graphs over flat tensors of any length, shaped so that they compile well."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from samestep.engine.decision import StepDecision
from samestep.engine.rules import OptionLayout, Options, Rule, exact_weight, run_rule
from samestep.state.slots import REMAINDER, STEP

# Inductor decides by this whether to use threads. It is odd, so nothing is assumed to divide it.
_LIKELY_LENGTH = (1 << 20) + 101
_ROW = 1024


@dataclass(frozen=True)
class Signature:
    """All that one kernel is specific to. Lengths and hyperparameters' values are not.

    A kernel's *vectors* are the weight, the gradient and the slots. Its *scalars* are the
    step, the options and the decision.
    """

    rule: Rule
    layout: OptionLayout
    sparse_names: frozenset[str]
    device: torch.device
    slot_names: tuple[str, ...]
    vectors: tuple[torch.dtype, ...]
    scalars: tuple[tuple[torch.dtype, int], ...]  # with their ndim: a pack may have many steps
    decided: tuple[bool, bool]


def trace(signature: Signature) -> tuple[fx.GraphModule, fx.GraphModule]:
    """One graph for the work on scalars alone, and one that takes the vectors and its results."""
    names = (*signature.slot_names, STEP.name)

    def update(weight: Tensor, grad: Tensor, *others: Tensor) -> None:
        state, rest = dict(zip(names, others, strict=False)), list(others[len(names) :])
        proceed = rest.pop() if signature.decided[1] else None
        decision = StepDecision(rest.pop() if signature.decided[0] else None, proceed)
        arguments = Options(signature.layout, rest), decision, signature.sparse_names
        if REMAINDER.name not in state:
            run_rule(signature.rule, weight, grad, state, *arguments)
            return
        # Inductor would skip a rounding whose result is widened again, and so find no
        # remainder. The slot gets the whole value, and the caller takes the weight off it.
        wide, remainder = exact_weight(weight, state), state.pop(REMAINDER.name)
        run_rule(signature.rule, wide, grad, state, *arguments)
        weight.copy_(wide)
        remainder.copy_(wide)

    scalars = [_scalar(dtype, ndim, signature.device) for dtype, ndim in signature.scalars]
    traced = _symbolic(update, _vectors(signature, _LIKELY_LENGTH) + scalars)
    length = example_inputs(traced)[0].shape[0]
    if not isinstance(length, torch.SymInt) or length.node.shape_env.guards:
        raise ValueError("it branches on the size of a tensor")
    on_cpu = signature.device.type == "cpu"
    if on_cpu:
        _take_norms_by_rows(traced)
    # On a GPU, redoing the scalars in every thread costs less than launching kernels for them.
    return _split(traced, len(signature.vectors), hoist=on_cpu)


def repeat(update: fx.GraphModule, signature: Signature, times: int) -> fx.GraphModule:
    """`update` for several parameters' vectors, one after another, with the same scalars."""
    width = len(signature.vectors)

    def updates(*tensors: Tensor) -> None:
        for start in range(0, times * width, width):
            update(*tensors[start : start + width], *tensors[times * width :])

    # Equal lengths would be taken for the same length.
    examples = [v for i in range(times) for v in _vectors(signature, _LIKELY_LENGTH + 64 * i)]
    scalars = [_scalar(s.dtype, s.ndim, signature.device) for s in example_inputs(update)[width:]]
    return _symbolic(updates, examples + scalars)


def simplest(device: torch.device) -> fx.GraphModule:
    """A graph that any working compiler takes."""
    return _symbolic(Tensor.neg_, [torch.empty((), device=device)])


def example_inputs(module: fx.GraphModule) -> list[Any]:
    """The fake tensors with which a graph was traced."""
    return [node.meta["val"] for node in module.graph.nodes if node.op == "placeholder"]


def _vectors(signature: Signature, length: int) -> list[Tensor]:
    return [torch.empty(length, dtype=t, device=signature.device) for t in signature.vectors]


def _scalar(dtype: torch.dtype, ndim: int, device: torch.device) -> Tensor:
    # The tracer takes a plain 0-dim float64 for a Python float, which only Dynamo can compile.
    example = torch.empty((_LIKELY_LENGTH,) * ndim, dtype=dtype, device=device)
    return nn.Parameter(example, requires_grad=False)


def _symbolic(function: Callable[..., object], examples: Sequence[Tensor]) -> fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    def returning_nothing(*tensors: Tensor) -> tuple[()]:
        function(*tensors)
        return ()

    traced: fx.GraphModule = make_fx(returning_nothing, tracing_mode="symbolic")(*examples)
    return traced


def _take_norms_by_rows(traced: fx.GraphModule) -> None:
    """On a CPU, Inductor's one long sum of squares is slow, and in older versions inexact."""
    for node in traced.graph.nodes:
        euclidean = node.target is torch.ops.aten.linalg_vector_norm.default
        if euclidean and len(node.args) == 1 and not node.kwargs and not _is_scalar(node.args[0]):
            node.target = _norm_by_rows


def _norm_by_rows(flat: Tensor) -> Tensor:
    count = flat.shape[0] // _ROW
    rows = flat.as_strided((count, _ROW), (_ROW, 1))
    rest = flat.as_strided((flat.shape[0] - count * _ROW,), (1,), count * _ROW)
    return ((rows * rows).sum(dim=1).sum() + (rest * rest).sum()).sqrt()


def _is_scalar(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.ndim == 0


def _split(
    traced: fx.GraphModule, vectors: int, hoist: bool
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Keep work on scalars out of the loops, where Inductor would redo it for every entry."""
    nodes = [node for node in traced.graph.nodes if node.op != "output"]
    inputs = [node for node in nodes if node.op == "placeholder"]
    early = dict.fromkeys(inputs[vectors:])
    for node in nodes if hoist else ():
        sources = node.all_input_nodes
        if sources and all(map(_is_scalar, [node, *sources])) and early.keys() >= set(sources):
            early[node] = None
    handed_over = [node for node in early if any(user not in early for user in node.users)]

    def subgraph(takes: list[fx.Node], runs: list[fx.Node], gives: list[fx.Node]) -> fx.GraphModule:
        graph, copies = fx.Graph(), {}
        for node in takes:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = node.meta["val"]
        for node in (node for node in runs if node not in inputs):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            # A scalar that comes from a norm stays here. A strided view makes Inductor store it.
            if node not in early and _is_scalar(node) and not all(map(_is_scalar, node.users)):
                view = torch.ops.aten.as_strided.default
                copies[node] = graph.call_function(view, (copies[node], [], []))
        graph.output(tuple(copies[node] for node in gives))
        return fx.GraphModule(traced, graph)

    late = [node for node in nodes if node not in early]
    return (
        subgraph(inputs[vectors:], list(early), handed_over),
        subgraph(inputs[:vectors] + handed_over, late, []),
    )
