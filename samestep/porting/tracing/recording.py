"""Records the original's tensor operations in a graph.

This takes two of torch's modes. The dispatch mode sees each ATen operation, but by then a traced
number has lost its expression. So the function mode swaps each such number for a marker, an
unlikely value that the dispatch mode recognizes.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.porting.ir.graph import MANY, SELF, Key, Node, TensorKind
from samestep.porting.ir.rewrites import TAKE_TENSORS
from samestep.porting.tracing import masking, schemas, tensors
from samestep.porting.tracing.branching import Branching
from samestep.porting.tracing.guards import Outside
from samestep.porting.tracing.numbers import Number, is_followed
from samestep.porting.tracing.refusal import Refusal, changes_outside
from samestep.porting.tracing.tensors import Traced, TracedStorage, aten, converted, view_of
from samestep.utils.ops import op_info

_MOST_ELEMENTS = 256  # of a tensor that is made from numbers, or turned into them
# These raise for a matrix that they cannot decompose, and have no form that says so.
_DECOMPOSITIONS = ("_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_pinv")
_FILLS = {"zeros": 0, "empty": 0, "empty_strided": 0, "zero": 0, "ones": 1}
LOSS = Key(SELF, ("loss",), TensorKind((), torch.float32))
NO_CLOSURE = "Call `step()` without a closure."


class NeedsNoClosure(Refusal):
    """Applies only to steps that are given a closure."""

    method = "step"


class Recorder(Branching):
    """One run of the original.

    Args:
        has_gradients: False for a method other than the step, which is captured without any.
    """

    def __init__(self, outside: Outside, has_gradients: bool, *branching: Any) -> None:
        super().__init__(*branching)
        self._outside, self._has_gradients = outside, has_gradients
        self._markers: dict[float, Node] = {}
        self._unseen: set[float] = set()

    def run(self, function: Callable[[], Any]) -> Any:
        with _CallRecorder(self), _OperationRecorder(self):
            return function()

    # Calls, as Python makes them

    def on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "requires_grad_") or name.startswith("register_"):
            self._require_own(name, getattr(function, "__self__", None), *args, *kwargs.values())
        if name == "__get__":
            return function(*args)
        if name in ("promote_types", "result_type", "can_cast"):
            return self._on_host(lambda: function(*args, **kwargs))
        if name in ("grad", "backward"):
            raise Refusal("operation", "calls autograd, as for a Hessian.")
        if name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), args, kwargs)
        if name in _SPECIAL and args and isinstance(args[0], Tensor):
            return _SPECIAL[name](self, *args, **kwargs)
        if name == "__set__" and function.__self__.__name__ == "data":
            return self.rebind(*args)
        if name in ("tensor", "as_tensor", "Tensor") and args and isinstance(args[0], list | tuple):
            values = [self.item(v) if isinstance(v, Tensor) else v for v in args[0]]
            args = (values, *args[1:])
        self._markers.clear()
        self._unseen.clear()
        result = function(*self._marked(args), **{k: self._marked(v) for k, v in kwargs.items()})
        if self._unseen:
            reason = f"gives `{name}` a changing number in a way that cannot be followed."
            raise Refusal("host-read", reason, "Write it with arithmetic on tensors.")
        return result

    def _require_own(self, name: str, member: Any, tensor: Any, value: Any = True, *_: Any) -> None:
        """Refuse access to anything but a weight, a gradient or state: the graph has no more."""
        what = getattr(member, "__name__", name).removesuffix("_")
        is_outside = not isinstance(tensor, Traced) or tensor.memory.is_outside
        if is_outside and (name != "__get__" or what == "grad"):
            raise Refusal("late-state", f"uses `{what}` of a tensor that is not in its groups.")
        if what == "grad" and not self._has_gradients:
            raise Refusal("python-state", "uses gradients, which only a captured `step` may do.")
        if name != "__get__" and vars(tensor).get("_is_param"):
            if name.startswith("register_"):
                raise changes_outside("a parameter's hooks")
            if what == "requires_grad" and value != tensor.requires_grad:
                raise changes_outside("a parameter's `requires_grad`")

    def _marked(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._marked, value))
        if type(value) is slice:
            bounds = (value.start, value.stop, value.step)
            return slice(
                *(operator.index(bound) if is_followed(bound) else bound for bound in bounds)
            )
        return self._marker(value.node) if is_followed(value) else value

    def _marker(self, node: Node) -> float:
        marker: float = 7_654_321 + 2 * len(self._markers)  # these are exact in float32
        marker = marker / 2**23 if node.kind is float else marker
        self._markers[marker] = node
        self._unseen.add(marker)
        return marker

    def _for_each(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plain, suffix = name.removesuffix("_"), "_" * name.endswith("_")
        name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(plain, plain) + suffix
        if plain in ("addcmul", "addcdiv") and len(args) == 4:
            args, kwargs = args[:-1], {"value": args[-1]}
        names = {"scalars": "value", "ord": "p"}
        count = len(next(arg for arg in args if isinstance(arg, list | tuple)))

        def one(index: int) -> Any:
            given = (*args, *kwargs.values())
            own = [arg[index] if isinstance(arg, list | tuple) else arg for arg in given]
            if name == "mul_" and own[0].element_size() == 2 and not isinstance(own[1], Tensor):
                own[1] = self._factor(own[1], own[0].dtype)
            keys = (names.get(key, key) for key in kwargs)
            named = dict(zip(keys, own[len(args) :], strict=True))
            function = getattr(Tensor if suffix else torch, name)
            return self.on_call(function, tuple(own[: len(args)]), named)

        return [one(index) for index in range(count)]

    def _factor(self, number: Any, dtype: torch.dtype) -> Any:
        """Some versions of `_foreach_mul_` round their number to the tensors' dtype first."""
        if not self._on_host(schemas.foreach_rounds_factors):
            return number
        return self.on_call(torch.full, ((), number), {"dtype": dtype})

    def item(self, tensor: Tensor) -> Any:
        if tensor.numel() != 1:
            raise RuntimeError(f"A tensor with {tensor.numel()} elements is not a number.")
        node = self._on_host(lambda: self.graph.item(self._read(tensor)))
        if node.op == "const":
            return node.args[0]
        return self.decide(node) if node.kind is bool else Number(node, self)

    def to_list(self, tensor: Any) -> Any:
        if tensor.numel() > _MOST_ELEMENTS:
            self.leave(tensor)
        return [self.to_list(row) for row in tensor.unbind()] if tensor.ndim else self.item(tensor)

    def leave(self, tensor: Traced, *args: Any, **kwargs: Any) -> Any:
        reason = "takes a tensor's values or memory out of torch, where they cannot be followed."
        raise Refusal("host-read", reason, "Use torch's operations on it.")

    def rebind(self, tensor: Traced, other: Traced) -> Traced:
        if not all(
            isinstance(side, Traced) and not side.memory.is_outside for side in (tensor, other)
        ):
            raise Refusal("late-state", "assigns `.data` of a tensor that is not its own.")
        is_alike = tensor.shape == other.shape and tensor.dtype == other.dtype
        if not is_alike or tensor.stride() != other.stride():
            self._on_host(lambda: Tensor.data.__set__(tensor, other))  # type: ignore[attr-defined]
        tensor.memory, tensor.views = other.memory, other.views
        return tensor

    # Operations, as ATen sees them

    def on_operation(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        info = op_info(op)
        name, in_place, out_names, is_view = info.name, info.is_in_place, info.out, info.is_view
        if name == "lift_fresh":
            return Traced(self._constant(args[0]))
        if name == "_local_scalar_dense":  # a tensor is given where a number is expected
            node = self.graph.item(self._read(args[0]))
            return self.decide(node) if node.kind is bool else self._marker(node)
        if name == "_linalg_check_errors":
            error = torch.linalg.LinAlgError(f"{args[1]}: The matrix cannot be factorized.")
            return self._raise_unless(self._read(args[0]), aten.eq.Scalar, 0, error)
        if name == "_assert_async":
            error = RuntimeError(*args[1:2] or ["Expected a tensor with a nonzero value."])
            return self._raise_unless(self._read(args[0]), aten.ne.Scalar, 0, error)
        if name.startswith("_assert"):
            return None
        if name in _DECOMPOSITIONS:
            matrix = self._read(args[0])
            size = self.graph.node(aten.abs.default, (matrix,), matrix.kind)
            error = torch.linalg.LinAlgError("The matrix to decompose is not finite.")
            self._raise_unless(size, aten.lt.Scalar, math.inf, error)
        schemas.require_followable(op, name)
        if is_view:
            return self._view(op, name, args)
        if not (in_place or out_names):
            nodes = self._compute(op, name, args, kwargs)
            outputs = [Traced(node, stride) for node, stride in nodes]
            return outputs[0] if info.result_count == 1 else tuple(outputs)
        targets = [args[0]] if in_place else [kwargs.pop(key) for key in out_names]
        results = self._compute(schemas.functional(op), name, args, kwargs)
        for target, (node, stride) in zip(targets, results, strict=True):
            if out_names and target.shape != node.kind.shape:
                self.rebind(target, Traced(node, stride))
            tensors.write(self.graph, target, node)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _raise_unless(self, node: Node, op: Any, bound: float, error: Exception) -> None:
        graph = self.graph
        holds = graph.node(op, (node, graph.const(bound)), TensorKind(node.kind.shape, torch.bool))
        everywhere = graph.node(aten.all.default, (holds,), TensorKind((), torch.bool))
        self.raise_if(graph.number("eq", graph.item(everywhere), 0), error)

    def _view(self, op: Any, name: str, args: tuple[Any, ...]) -> Any:
        source, rest = args[0], self._frozen(args[1:], False)
        if not isinstance(source, Traced):
            source = Traced.of(TracedStorage(self._read(source), is_outside=True), (), None)
        results = schemas.result_kinds(op, schemas.described((source, *rest)), ())
        if name in ("unbind", "split", "split_with_sizes"):
            dim = (*rest, 0)[name != "unbind"]
            op, views, start = aten.select.int if name == "unbind" else aten.slice.Tensor, [], 0
            for kind, stride in results:
                end = start + (1 if name == "unbind" else kind.shape[dim])
                link = (op, (dim, start) if name == "unbind" else (dim, start, end), kind)
                views.append(Traced.of(source.memory, (*source.views, link), stride))
                start = end
            return views
        kind, stride = results[0]
        return Traced.of(source.memory, source.views + view_of(op, source, rest, kind), stride)

    def _compute(self, op: Any, name: str, args: Any, kwargs: Any) -> list[tuple[Node, Any]]:
        graph, base = self.graph, name.removeprefix("new_").removesuffix("_like")
        follows = name in TAKE_TENSORS or base in ("full", "fill", "scalar_tensor")
        kwargs = {k: v for k, v in kwargs.items() if k not in ("device", "pin_memory", "layout")}
        frozen = tuple(self._frozen(arg, follows) for arg in args)
        named = tuple((key, self._frozen(value, follows)) for key, value in kwargs.items())
        if masked := masking.through_masks(graph, name, frozen):
            return [(masked, None)]
        given = args, tuple(kwargs.items())
        shapes = given if follows else self._unmarked(given)
        results = schemas.result_kinds(op, *schemas.described(shapes))
        kind, stride = results[0]
        if name.endswith("_like") and frozen[0].op == "masked":
            raise masking.dynamic_shape(name)
        if base in _FILLS:
            return [(graph.fill(graph.const(_FILLS[base]), kind), stride)]
        if base in ("full", "fill", "scalar_tensor"):
            value = frozen[-1] if frozen[-1].is_number else graph.item(frozen[-1])
            return [(graph.fill(value, kind), stride)]
        if name in ("clone", "_to_copy", "copy"):
            return [(converted(graph, frozen[name == "copy"], kind), stride)]
        if name == "_unsafe_view":
            op, frozen = aten.reshape.default, (frozen[0], kind.shape)
        if op_info(op).result_count == 1:
            return [(masking.applied(graph, op, frozen, kind, named), stride)]
        whole = graph.node(op, frozen, tuple(kind for kind, _ in results), named)
        picks = (graph.node("pick", (whole, n), kind) for n, kind in enumerate(whole.kind))
        return [(pick, stride) for pick, (_, stride) in zip(picks, results, strict=True)]

    def _frozen(self, value: Any, follows: bool) -> Any:
        """An argument as a node stores it. Numbers become nodes if the operation `follows` them."""
        if isinstance(value, Tensor):
            return self._read(value)
        if isinstance(value, list | tuple):  # of tensors, or of sizes
            return tuple(self._frozen(item, False) for item in value)
        if type(value) not in (int, float, bool):
            return value
        if (node := self._markers.get(value)) is None:
            return self.graph.const(value) if follows else value
        self._unseen.discard(value)
        return node if follows else self.value_of(node, "sets a shape or a mode of an operation")

    def _unmarked(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._unmarked, value))
        return value if isinstance(value, Tensor) else self._frozen(value, False)

    def _read(self, tensor: Tensor) -> Node:
        if isinstance(tensor, Traced):
            node = tensors.read(self.graph, tensor)
        else:
            node = self._constant(tensor)
            self._on_host(lambda: self._outside.add_values(tensor))
        if node.op == "input" and node.args[0] == LOSS:
            raise NeedsNoClosure("host-read", "reads its closure's loss.", NO_CLOSURE)
        if node.param is not None and node.param != MANY:
            self._focus = node.param
        return node

    def _constant(self, tensor: Tensor) -> Node:
        """A real tensor, from `torch.tensor` or from outside, as the numbers that it holds."""
        if tensor.numel() > _MOST_ELEMENTS or tensor.requires_grad or not tensor.is_cpu:
            reason = "reads a tensor that is neither a parameter, a gradient nor its own state."
            raise Refusal("host-tensor", reason, "Make the tensor in the optimizer's `__init__`.")
        graph, kind = self.graph, TensorKind(tuple(tensor.shape), tensor.dtype)
        values = self._on_host(lambda: tensor.reshape(-1).tolist()) or [0]
        nodes = [self._frozen(value, True) for value in values]
        if len(set(nodes)) == 1:
            return graph.fill(nodes[0], kind)
        elements = tuple(graph.fill(node, TensorKind((1,), kind.dtype)) for node in nodes)
        flat = graph.node(aten.cat.default, (elements,), TensorKind((len(nodes),), kind.dtype))
        return graph.node(aten.reshape.default, (flat, kind.shape), kind)


def _in_place_view(name: str) -> Callable[..., Any]:
    return lambda self, x, *args, **kwargs: self.rebind(x, getattr(x, name)(*args, **kwargs))


def _conversion(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda self, tensor: convert(self.item(tensor))


_SPECIAL: dict[str, Callable[..., Any]] = {
    "item": Recorder.item,
    "tolist": Recorder.to_list,
    "__bool__": _conversion(bool),
    "is_nonzero": _conversion(bool),
    "__float__": _conversion(float),
    "__int__": _conversion(int),
    "__index__": _conversion(operator.index),
    "__format__": lambda self, tensor, specification: self.text_of(self._read(tensor), ""),
    "__deepcopy__": lambda self, tensor, memo: tensor.detach().clone(),
    "equal": lambda self, a, b: a.shape == b.shape and self.item((a == b).all()),
    "allclose": lambda self, *args, **named: self.item(
        self.on_call(torch.isclose, args, named).all()
    ),
    "set_": Recorder.rebind,
    **dict.fromkeys(("numpy", "__array__", "data_ptr", "untyped_storage"), Recorder.leave),
    **{f"{name}_": _in_place_view(name) for name in ("squeeze", "unsqueeze", "t", "transpose")},
}


class _CallRecorder(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracing = sys.gettrace()
        sys.settrace(None)  # none of what follows is the original's code
        try:
            return self._recorder.on_call(func, args, kwargs or {})
        finally:
            sys.settrace(tracing)


class _OperationRecorder(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            return self._recorder.on_operation(func, args, kwargs or {})
