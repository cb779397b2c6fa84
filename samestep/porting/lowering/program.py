"""Cuts a capture into what the host computes, what parameters share, and a rule for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.engine.rules.rule import Options, Rule, State, Update
from samestep.porting.capture.counting import Sweep
from samestep.porting.capture.exploring import Capture
from samestep.porting.capture.layouts import GRAD, PHASE, RAISES, WEIGHT, phase_key
from samestep.porting.capture.machine import Machine
from samestep.porting.capture.slots import SlotTable, constant_in, step_key
from samestep.porting.ir.bounds import Bounds
from samestep.porting.ir.graph import (
    CONSTANT,
    MANY,
    OPTION,
    VARYING,
    Graph,
    Key,
    Node,
    Owner,
    TensorKind,
    evaluate,
    in_order,
    joined,
)
from samestep.porting.ir.rewrites import REWRITES
from samestep.porting.ir.routines import Routine, dtype_of, is_pointwise, name_of
from samestep.porting.lowering.checks import Check
from samestep.quirks import operations
from samestep.quirks.findings import Finding
from samestep.state.slots import STEP

_ENTRY_BY_ENTRY = ("where", "rsub", "masked_fill", "floor_divide")  # not tagged so in every torch
_REDUCTIONS = ("linalg_vector_norm", "sum", "mean", "max", "min", "std", "var", "any", "all")


class PortedRule:
    """One parameter's routine, as a rule. What it shares with others reaches it as options.

    Args:
        reads, writes: `WEIGHT`, `GRAD` or a slot's name for each of the routine's inputs and
            outputs. A number is a place among the shared values.
    """

    def __init__(
        self, routine: Routine, reads: Sequence[Any], writes: Sequence[Any], name: str
    ) -> None:
        self._routine, self._reads, self._writes = routine, reads, writes
        self.__qualname__ = name

    def __call__(self, weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        return self.given(lambda place: getattr(options, f"shared{place}"), weight, grad, state)

    def given(
        self, shared: Callable[[int], Tensor], weight: Tensor, grad: Any, state: State
    ) -> Update:
        own: dict[Any, Tensor] = {**state, WEIGHT: weight, GRAD: grad}

        def read(place: int) -> Tensor:
            source = self._reads[place]
            return shared(source) if isinstance(source, int) else own[source]

        new = dict(zip(self._writes, self._routine(read, weight.device, weight.shape), strict=True))
        return new.pop(WEIGHT, None), new


class ParamRule(NamedTuple):
    """A parameter's rule, and the shared values that it takes."""

    rule: Rule
    takes: tuple[Node, ...]


class Program:
    """One call of the original, ready for a device.

    Attributes:
        uploads: the numbers that the host works out from the options, in its own precision.
        parts: by its place, what happens to each parameter.
        written: the names of the slots that it changes.
        shared_writes: the new value of each shared slot that changes, by name.
        grad_writes: what it leaves in gradients, as one that keeps its momentum there does.
        check: what finds out whether the original would raise, unless it never does.
    """

    def __init__(
        self,
        machine: Machine,
        table: SlotTable,
        capture: Capture,
        options: Mapping[Key, float],
        float64: bool,
        rules: dict[Any, Rule],
    ) -> None:
        self.capture, self.table, self.float64 = capture, table, float64
        self.guards = dict(capture.guards)
        self._machine, self._options, self._rules = machine, options, rules
        graph = machine.graph
        sweep = Sweep(graph, capture.outputs, table.derived, options, self.guards)
        outputs = {key: node for key, node in capture.outputs.items() if key not in table.derived}
        flags = {key: outputs.pop(key) for key in list(outputs) if key.path[0] == RAISES}
        flags = graph.rewritten(flags, self._with_clear_flags)
        bounds = Bounds(graph, outputs, self._start_of, sweep.counts, options, self.guards)
        flags = graph.rewritten(flags, bounds.simplified)
        flags = {key: flag for key, flag in flags.items() if not sweep.is_never_set(flag)}
        if not float64:
            outputs = graph.rewritten(outputs, sweep.without_ties)
        needed = in_order(node for key, node in outputs.items() if not _is_grad(key))
        used = {node for node in needed if node.level == VARYING}
        # What it leaves in a gradient matters only if this step has no use for it.
        outputs = {key: it for key, it in outputs.items() if not (_is_grad(key) and it in used)}
        for stage in (self._without_first_zeros, self._with_derived, self._with_stable_powers):
            outputs, flags = graph.rewritten(outputs, stage), graph.rewritten(flags, stage)
        checks = [graph.number("mul", flag, key.path[1] + 1) for key, flag in flags.items()]
        outputs = {key: node for key, node in outputs.items() if node is not graph.leaf(key)}
        self.written = {table.names[key.owner].get(key, "") for key in outputs} - {""}
        readers = _readers(in_order(outputs.values(), _OnHost()), outputs)
        self._nodes = in_order([*outputs.values(), *checks], _OnHost())
        self.uploads = [node for node in self._nodes if node in _OnHost()]

        own: dict[int, dict[Key, Node]] = {}
        self.shared_writes: dict[str, Node] = {}
        self.grad_writes: dict[int, Node] = {}
        for key, node in outputs.items():
            if _is_grad(key):
                self.grad_writes[key.owner.number] = node
            elif key.owner.level == "param":
                own.setdefault(key.owner.number, {})[key] = node
            else:
                self.shared_writes[table.names[key.owner][key]] = node
        self.parts = {n: self._part(n, it, _Boundary(n, readers)) for n, it in own.items()}
        taken = [node for part in self.parts.values() for node in part.takes]
        self._shared = list(
            dict.fromkeys([*taken, *self.shared_writes.values(), *self.grad_writes.values()])
        )
        given = {*self.uploads, *(node for node in self._nodes if node.op == "input")}
        self._routine = Routine(self._shared, given, float64)
        self.check = Check(checks, given, float64, machine.errors) if checks else None

    def holds(self, options: Mapping[Key, float]) -> bool:
        """Whether the original would go the way that was captured, with these options."""
        return evaluate(list(self.guards), options) == list(self.guards.values())

    def shared_values(
        self, read: Callable[[Node], Tensor], device: torch.device
    ) -> dict[Node, Tensor]:
        """All that is computed before any parameter changes. `read` gives leaves and uploads."""
        values = self._routine(lambda place: read(self._routine.inputs[place]), device)
        return dict(zip(self._shared, values, strict=True))

    def name(self, key: Key) -> Any:
        """What a rule calls a leaf."""
        if key.path in (WEIGHT, GRAD) and key.owner.level == "param":
            return key.path
        return STEP.name if key == step_key(key.owner) else self.table.names[key.owner][key]

    @property
    def rewrites(self) -> list[str]:
        """The operations that some vendor lacks, and that it does without."""
        names = {name_of(node.op) for node in self._nodes if not isinstance(node.op, str)}
        troubled = {
            key.partition(":")[0] for key, row in operations.table().items() if row.troubled
        }
        return sorted(names & REWRITES.keys() & troubled)

    @property
    def rounds_narrowly(self) -> bool:
        """Whether the original computes anything in 16 bits."""
        dtypes = {node.kind.dtype for node in self._nodes if isinstance(node.kind, TensorKind)}
        return not dtypes.isdisjoint((torch.bfloat16, torch.float16))

    def troubles(self) -> Iterator[tuple[operations.Row, Finding]]:
        """What remains that some vendor lacks."""
        for node in self._nodes:
            for row in filter(None, map(operations.table().get, _rows_for(node))):
                if row.troubled:
                    yield row, row.finding(node.site)

    def depends_on(self, owner: Owner, path: tuple[Any, ...]) -> bool:
        """Whether a value that the original holds has a say in anything but itself."""
        outputs = self.capture.outputs.items()
        others = in_order(node for key, node in outputs if key[:2] != (owner, path))
        return any(it.op == "input" and it.args[0][:2] == (owner, path) for it in others)

    # Rewriting the graph

    def _without_first_zeros(self, node: Node) -> Node:
        """A slot holds zeros while its owner's layout lacks it, so nothing need choose them."""
        if node.op != "select" or node.args[2].op != "input" or node.args[0].op != "eq":
            return node
        (phase, number), key = node.args[0].args, node.args[2].args[0]
        if phase.args != (phase_key(key.owner),) or constant_in(node.args[1]) != 0:
            return node
        layout = self._machine.layouts[key.owner][number.args[0]]
        held = self._machine.slots_in(key.owner, layout).values()
        is_slot = key in self.table.initial and key.path != PHASE
        return node.args[2] if is_slot and key not in held else node

    def _start_of(self, key: Key) -> Any:
        return constant_in(self.table.initial[key]) if key in self.table.initial else None

    def _with_clear_flags(self, node: Node) -> Node:
        is_flag = node.op == "input" and node.args[0].path[0] == RAISES
        return self._machine.graph.const(0) if is_flag else node

    def _with_derived(self, node: Node) -> Node:
        return self.table.derived.get(node.args[0], node) if node.op == "input" else node

    def _with_stable_powers(self, node: Node) -> Node:
        """In float32, βᵗ drifts and 1 − βᵗ loses half its digits. The host takes log β instead."""
        graph: Graph = self._machine.graph
        if node.op == "pow" and node.level == VARYING and node.kind is float:
            base, exponent = node.args
            if base.level != VARYING and evaluate([base], self._options)[0] > 0:
                self.guards[graph.number("gt", base, 0)] = True
                return graph.number("exp", graph.number("mul", exponent, graph.number("log", base)))
        if node.op == "sub" and node.level == VARYING and node.args[1].op == "exp":
            one, power = node.args
            if one.op == "const" and one.args[0] == 1:
                return graph.number("neg", graph.number("expm1", *power.args))
        return node

    # Cutting it

    def _part(self, place: int, outputs: dict[Key, Node], boundary: _Boundary) -> ParamRule:
        shape, nodes = self._machine.kinds[place].shape, in_order(outputs.values(), boundary)
        others = [it for it in nodes if it in boundary and it.param != place]
        own = [it for it in nodes if not (it in boundary and it.param != place)]
        mixing = [it for it in own if not _keeps_entries_apart(it, shape)]
        any_shape = bool(shape) and all(it.is_scalar for it in others)
        any_shape = any_shape and all(_reduces_all(it, shape) for it in mixing)
        kind = any_shape and not mixing, any_shape and bool(mixing)  # as a `Rule` takes them
        routine = Routine(list(outputs.values()), boundary, self.float64, any_shape)
        takes = [it for it in routine.inputs if it.op != "input" or it.param != place]
        reads = tuple(
            takes.index(it) if it in takes else self.name(it.args[0]) for it in routine.inputs
        )
        writes = tuple(map(self.name, outputs))
        form = (
            routine.form,
            reads,
            writes,
            kind,
            tuple(dtype_of(it.kind, True) for it in takes),
        )
        if form not in self._rules:
            name = self._machine.recipe.kind.__name__
            self._rules[form] = Rule(PortedRule(routine, reads, writes, name), *kind)
        return ParamRule(self._rules[form], tuple(takes))


def _is_grad(key: Key) -> bool:
    return key.path == GRAD and key.owner.level == "param"


def _rows_for(node: Node) -> Iterator[str]:
    """The keys of the table of operations that apply to a node."""
    name, dtype = name_of(node.op), getattr(node.kind, "dtype", torch.float64)
    is_aten = not isinstance(node.op, str)
    if is_aten and name not in REWRITES:
        plain = name.strip("_") if name.startswith("__") else name
        yield f"{plain}:stable" if dict(node.kwargs).get("stable") else plain
    # Small integers are held in int32, which differs only where one could wrap around.
    narrows = name == "cast" and not node.args[0].kind.dtype.is_floating_point
    if dtype != torch.float64 and (narrows or (is_aten and not node.op.is_view)):
        yield f"dtype:{str(dtype).removeprefix('torch.')}"


class _OnHost:
    """The numbers that follow from the options alone."""

    def __contains__(self, node: Any) -> bool:
        return bool(node.level == OPTION and node.is_number)


@dataclass
class _Boundary:
    """The nodes that a parameter's rule is given: its own leaves, and what is not its alone."""

    place: int
    readers: Mapping[Node, int | None]

    def __contains__(self, node: Any) -> bool:
        if node.op == "input":
            return True
        if node.level == CONSTANT or node.param == self.place or type(node.kind) is tuple:
            return False
        if node.param is None:
            return bool(node.is_scalar)
        return bool(node.param != MANY or self.readers[node] == MANY)


def _readers(nodes: Sequence[Node], outputs: Mapping[Key, Node]) -> dict[Node, int | None]:
    """The one parameter whose outputs need each node, or `MANY`."""
    readers: dict[Node, int | None] = {}
    for (owner, _, _), node in outputs.items():
        readers[node] = joined(readers.get(node), owner.number if owner.level == "param" else MANY)
    for node in reversed(nodes):
        for it in node.inputs:
            readers[it] = joined(readers.get(it), readers[node])
    return readers


def _keeps_entries_apart(node: Node, shape: tuple[int, ...]) -> bool:
    if not (node.is_scalar or (isinstance(node.kind, TensorKind) and node.kind.shape == shape)):
        return False
    if node.is_scalar and not all(it.is_scalar for it in node.inputs):
        return False
    return is_pointwise(node) or name_of(node.op) in _ENTRY_BY_ENTRY


def _reduces_all(node: Node, shape: tuple[int, ...]) -> bool:
    """Whether it makes one number of all entries, without naming their dimensions."""
    if name_of(node.op) not in _REDUCTIONS or not node.is_scalar or len(node.inputs) != 1:
        return False
    arguments = (*node.args, *(value for _, value in node.kwargs))
    return node.inputs[0].kind.shape == shape and not any(type(it) is tuple for it in arguments)
