"""The original as a state machine.

Whatever the optimizer, a group or a parameter holds is in one of a few *layouts*: empty before
the first step, say, and filled after it. A layout's tensors are slots, and so are those of its
numbers that have been seen to change. Which layout an owner is in is one more slot, its *phase*.
"""

from __future__ import annotations

import functools
import inspect
import math
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from samestep.engine.rules.schedules import ParamGroup
from samestep.porting.capture import calls
from samestep.porting.capture.calls import Closure, GroupOptions, MethodCall
from samestep.porting.capture.counting import adds_one
from samestep.porting.capture.instances import NUMBER, ConstructorArgs, Instance, followed_options
from samestep.porting.capture.layouts import (
    COMMON_COUNT,
    COUNT,
    GRAD,
    RAISES,
    WEIGHT,
    Location,
    StateLayout,
    layouts_of,
    overlapping,
    phase_key,
    require_bounded,
)
from samestep.porting.ir.graph import MANY, SELF, Graph, Key, Node, Owner, TensorKind, is_constant
from samestep.porting.tracing import objects, watching
from samestep.porting.tracing.branching import Fork, Probed
from samestep.porting.tracing.guards import Outside
from samestep.porting.tracing.numbers import Number, is_followed, plain
from samestep.porting.tracing.recording import Recorder
from samestep.porting.tracing.refusal import Refusal, blaming, changes_outside
from samestep.porting.tracing.tensors import Traced, TracedStorage, is_traced, read
from samestep.state.slots import working_dtype
from samestep.utils.callers import Site


@dataclass
class Traits:
    """What has been learnt of the original that decides which slots there are.

    Attributes:
        owned: the options that the original sets itself, each with its group's index.
        miscounting: the parameters whose `state["step"]` is not the number of their steps.
        irregular: those whose phase is not simply 0 before their first step and 1 after it.
        names: the attributes that the original has looked up.
        has_tables: the original indexes a list by a count, as a cache does.
        in_lockstep: that count is each parameter's own, so all must have the same.
    """

    owned: set[tuple[int, str]] = field(default_factory=set)
    miscounting: set[int] = field(default_factory=set)
    irregular: set[int] = field(default_factory=set)
    names: frozenset[str] = frozenset()
    has_tables: bool = False
    in_lockstep: bool = False

    def unowned(self, index: int, group: ParamGroup) -> ParamGroup:
        """The options of the group at `index` that the original leaves to the user."""
        return {k: v for k, v in group.items() if k != "params" and (index, k) not in self.owned}


class Retrace(Exception):
    """A number that was taken for a constant has changed, so all runs so far are void."""


class Machine:
    """Runs the original without values, from any phases.

    Args:
        like: for each parameter, a tensor with the shape and the strides that it is to have.
    """

    def __init__(self, ctor: ConstructorArgs, like: Sequence[Tensor], traits: Traits) -> None:
        self.ctor, self.traits, self.graph = ctor, traits, Graph()
        self.kinds = [_working_kind(param) for param in like]
        self.variables: dict[Location, type] = {}
        self.layouts: dict[Owner, list[StateLayout]] = {}
        self.in_use = self.returns_value = False
        self._lines = 100_000 + 5_000 * len(like)
        self._aliased: set[Location] = set()
        self._overwritten: set[Location] = set()
        self._counts: dict[tuple[Node, Node | None], bool] = {}

        self.errors: list[BaseException] = []  # by the number in the path of each one's flag
        self._error_numbers: dict[tuple[Site, type], int] = {}
        self._handled: dict[Any, bool] = {}
        self._new_layouts: list[tuple[Owner, StateLayout]] = []

        params = [Traced(self._leaf(n, WEIGHT), param.stride()) for n, param in enumerate(like)]
        for param in params:
            vars(param)["_is_param"] = True
        # A constructor runs once, so what it reads needs no guard afterwards.
        first, self.outside = Outside(lenient=True), Outside(ctor.lenient)
        for outside in (first, self.outside):
            outside.add_parameters(() if ctor.lenient else ctor.params)
            outside.own.update(map(id, ctor.params))
            outside.add("", ctor.kind)
        first.add("an argument", ctor.given)
        self.foreign = lambda: first.ids | self.outside.ids
        self.instance = Instance(ctor, params, self.foreign)
        self.instance.has_tables = traits.has_tables
        self.recorder = Recorder(first, True, self.graph, {}, _refuse_branch)  # the latest run's
        watch = watching.Watch(self.graph, first, self._lines, ctor.lenient)
        with torch.no_grad(), blaming("__init__"):
            self.recorder.run(lambda: watch.call(self.instance.build))
        if not ctor.lenient:
            self._require_only_built()
        self.outside.own |= self.instance.own_ids
        groups = self.instance.original.param_groups
        self.first_groups = list(map(self.unshared, groups))
        for number, members in enumerate(self.instance.members):
            self.graph.group_of.update(dict.fromkeys(members, number))
            for name, value in self.first_groups[number].items():
                if name != "params" and any(map(is_traced, objects.flattened(value))):
                    traits.owned.add((number, name))
        trees = self.instance.take(traits.owned)
        for owner, layout in layouts_of(self.instance, trees).items():
            self.layouts[owner] = []
            self._phase_of(owner, layout)
        self._guard_leaves()
        self._track_aliases({owner: layouts[0] for owner, layouts in self.layouts.items()})

    def _require_only_built(self) -> None:
        """Refuse a constructor with effects that a port would lose, since it never really runs."""
        weights = enumerate(map(self.node_of, self.instance.params))
        if any(node is not self._leaf(index, WEIGHT) for index, node in weights):
            raise Refusal("python-state", "changes the weights in its constructor.")
        hooks = vars(self.instance.original).items()
        if any(value for name, value in hooks if name.startswith("_optimizer_step_")):
            raise Refusal("python-state", "has hooks on its own step.")

    # What has been learnt

    @property
    def version(self) -> tuple[int, ...]:
        """Changes whenever the slots do."""
        traits, floats = self.traits, sum(cls is float for cls in self.variables.values())
        sizes = map(len, (self.variables, traits.owned, traits.miscounting, traits.irregular))
        return sum(map(len, self.layouts.values())), floats, *sizes

    def unshared(self, options: ParamGroup) -> ParamGroup:
        """A copy that no run will change. A list that is the user's stays theirs."""
        foreign = self.foreign()
        return {k: v if id(v) in foreign else calls.copied(v) for k, v in options.items()}

    def key(self, index: int, path: objects.Path) -> Key:
        """The key of a parameter's weight or gradient."""
        return Key(Owner("param", index), path, self.kinds[index])

    def flag(self, param: int | None, group: int | None, site: Site, error: BaseException) -> Key:
        """The key of the flag which says that `error` is raised for a parameter, a group or all."""
        number = self._error_numbers.setdefault((site, type(error)), len(self.errors))
        if number == len(self.errors):
            self.errors.append(error)
        levels = {"param": param, "group": group}
        owners = (Owner(level, n) for level, n in levels.items() if n is not None and n != MANY)
        return Key(next(owners, SELF), (RAISES, number), int)

    def slots_in(self, owner: Owner, layout: StateLayout) -> dict[objects.Path, Key]:
        kinds = {
            path: form if type(form) is TensorKind else self.variables.get((owner, path))
            for path, form in layout.forms.items()
            if type(form) is TensorKind or form is NUMBER
        }
        return {path: Key(owner, path, kind) for path, kind in kinds.items() if kind}

    def node_of(self, value: Any) -> Node:
        if isinstance(value, Traced):
            return read(self.graph, value)
        if isinstance(value, Tensor):
            reason = "keeps a tensor that was made outside the optimizer."
            raise Refusal("host-tensor", reason, "Make it in `__init__`, or pass a number.")
        return value.node if is_followed(value) else self.graph.const(plain(value))

    # One run

    def run(
        self,
        call: MethodCall,
        settings: GroupOptions,
        phases: Mapping[Owner, int],
        choose: Callable[[Fork, Any], bool],
        with_closure: bool = False,
    ) -> tuple[dict[Key, Node], Recorder]:
        """The new value of all that `call` changes. Raises what the original does, or `Retrace`."""
        while True:
            branching = self.graph, settings.values, choose, self._handled, self.traits.has_tables
            has_gradients = call.method in ("step", "zero_grad")
            recorder = self.recorder = Recorder(self.outside, has_gradients, *branching)
            options, memories = self._set_up(call, settings, phases, recorder)
            given = [{k: calls.copied(v) for k, v in group.items()} for group in options]
            escaped = None
            try:
                result = self._call(call, Closure(self.graph, memories) if with_closure else None)
            except (Exception, Probed) as error:
                if recorder.probe is None:
                    raise
                escaped = error
            if recorder.probe is None:
                break
            self._handled[recorder.probe[0]] = escaped is not recorder.probe[1]
        if recorder.text_site is not None and not self.ctor.lenient:
            reason = "turns a value that changes from step to step into text."
            raise Refusal("host-read", reason, "Log it from the loop.", recorder.text_site)
        self.returns_value |= call.method == "step" and result is not None and not with_closure
        if call.method != "step" and result is not None and result is not self.instance.original:
            reason = "returns a value, which a port has only on the device."
            raise Refusal("host-read", reason, "Read `optimizer.state` or `state_dict()` instead.")
        self._overwritten.update(at for at, memory in memories.items() if memory.written)
        outputs = self._outputs(call, settings, phases, given)
        for condition, failure in recorder.failures.items():
            key = self.flag(condition.param, condition.group, *failure)
            otherwise = outputs.get(key, self.graph.leaf(key))
            outputs[key] = self.graph.select(condition, self.graph.const(1), otherwise)
        return outputs, recorder

    def _call(self, call: MethodCall, closure: Closure | None) -> Any:
        kwargs = dict(call.kwargs)
        if closure and "closure" in inspect.signature(self.ctor.kind.step).parameters:
            kwargs["closure"] = closure
        self.outside.add_name(call.method)
        self.outside.add("an argument", (call.args, call.kwargs))
        watch = watching.Watch(self.graph, self.outside, self._lines, self.ctor.lenient)
        method = functools.partial(self.instance.call, call.method, *call.args, **kwargs)
        try:
            with torch.no_grad():
                return self.recorder.run(lambda: watch.call(method))
        finally:
            self.traits.names |= self.outside.names

    def _common_count(self, key: Key, call: MethodCall) -> Key:
        """In lockstep, the parameters of a step all have one count. `exploring` says whose."""
        is_count = key.path == COUNT and key.owner.level == "param"
        shares = self.traits.in_lockstep and is_count and key.owner.number in call.present
        return Key(SELF, COMMON_COUNT, key.kind) if shares else key

    def _set_up(
        self,
        call: MethodCall,
        settings: GroupOptions,
        phases: Mapping[Owner, int],
        recorder: Recorder,
    ) -> tuple[list[ParamGroup], dict[Location, TracedStorage]]:
        graph = self.graph
        memories: dict[Location, TracedStorage] = {}
        starts = {owner: layouts[phases[owner]] for owner, layouts in self.layouts.items()}
        slots = {owner: self.slots_in(owner, layout) for owner, layout in starts.items()}

        def leaf(owner: Owner, path: objects.Path, old: Any) -> Any:
            if (key := slots[owner].get(path)) is None:
                return old
            key = self._common_count(key, call)
            if not isinstance(key.kind, TensorKind):
                return Number(graph.leaf(key), recorder)
            shared = memories.get(starts[owner].aliases.get(path, (owner, path)))
            if shared is None or shared.node.kind != key.kind:
                shared = TracedStorage(graph.leaf(key))
            memories[owner, path] = shared
            return Traced.of(shared, (), old.stride())

        def follow(key: Key, value: Any) -> Number:
            return Number(graph.leaf(key, on_host=key not in settings.on_device), recorder)

        unowned = [self.traits.unowned(*pair) for pair in enumerate(settings.options)]
        options = [followed_options(n, group, follow) for n, group in enumerate(unowned)]
        for group in options:
            for name, value in group.items():
                for item in calls.flattened(value):  # a step is given copies of the lists
                    self._reach(f'group["{name}"]', item)
        params: Any = self.instance.params
        for index, param in enumerate(params):
            is_outside = index not in graph.group_of
            param.memory, param.views = TracedStorage(self._leaf(index, WEIGHT), is_outside), ()
            memories[Owner("param", index), WEIGHT] = param.memory
            param.requires_grad_(index in call.present or index not in settings.frozen)
            present = index in call.present
            param.grad = Traced(self._leaf(index, GRAD), param.stride()) if present else None
        self.instance.put({owner: start.tree for owner, start in starts.items()}, leaf, options)
        return options, memories

    def _reach(self, label: str, value: Any, attribute: str | None = None) -> None:
        """Guard what an option or a leaf of a layout refers to."""
        if not is_traced(value):
            self.outside.add(label, value, attribute)

    def _outputs(
        self,
        call: MethodCall,
        settings: GroupOptions,
        phases: Mapping[Owner, int],
        given: list[ParamGroup],
    ) -> dict[Key, Node]:
        graph, variables = self.graph, dict(self.variables)
        took_options = self._find_owned(settings, given)
        trees = self.instance.take(self.traits.owned)
        ends = layouts_of(self.instance, trees)
        reached = {owner: self._phase_of(owner, end) for owner, end in ends.items()}
        self._guard_leaves()
        if took_options or variables != self.variables:
            raise Retrace
        self._track_aliases(ends)
        outputs: dict[Key, Node] = {}
        for owner, end in ends.items():
            before = self.slots_in(owner, self.layouts[owner][phases[owner]])
            after = self.slots_in(owner, end)
            for key in before.values():  # a slot that a layout lacks holds zeros
                outputs[key] = zero(graph, key)
            outputs |= {key: self.node_of(end.leaves[path]) for path, key in after.items()}
            if reached[owner] != phases[owner]:
                outputs[phase_key(owner)] = graph.const(reached[owner])
            if owner.level == "param":
                index, param = owner.number, self.instance.params[owner.number]
                stepped = call.method == "step" and index in call.present
                outputs[self.key(index, WEIGHT)] = weight = self.node_of(param)
                if weight.kind != self.kinds[index]:
                    raise Refusal("dynamic-shape", "changes a parameter's shape or dtype.")
                if stepped and param.grad is not None:
                    outputs[self.key(index, GRAD)] = self.node_of(param.grad)
                if call.method == "zero_grad" and index in call.present:
                    self._require_cleared(param.grad)
                if reached[owner] != (1 if stepped else phases[owner]):
                    self.traits.irregular.add(index)
                count = outputs[after[COUNT]] if COUNT in after else None
                constant = COUNT in end.forms and count is None  # so far
                start = before.get(COUNT) and self._common_count(before[COUNT], call)
                if not (constant or self._counts_steps(start, count, stepped)):
                    self.traits.miscounting.add(index)
        return {key: node for key, node in outputs.items() if node is not graph.leaf(key)}

    def _require_cleared(self, grad: Any) -> None:
        node = None if grad is None else self.node_of(grad)
        if node is not None and node is not self.graph.fill(self.graph.const(0), node.kind):
            raise Refusal("python-state", "keeps some of a gradient.")

    def _leaf(self, index: int, path: objects.Path) -> Node:
        return self.graph.leaf(self.key(index, path))

    # Learning from a run

    def _phase_of(self, owner: Owner, layout: StateLayout) -> int:
        layouts = self.layouts[owner]
        phase = next((n for n, old in enumerate(layouts) if old.matches(layout)), len(layouts))
        if phase == len(layouts):
            require_bounded(layouts, layout)
            layouts.append(layout)
            self._new_layouts.append((owner, layout))
        for path, form in layout.forms.items():
            if form is NUMBER:
                new, old = layout.leaves[path], layouts[phase].leaves[path]
                is_unfilled = self.traits.has_tables and type(new) is float and math.isnan(new)
                if (owner, path) in self.variables or is_unfilled or not _same_number(new, old):
                    self._widen(owner, path, new)
        return phase

    def _guard_leaves(self) -> None:
        """Whatever a new layout refers to and does not own is outside."""
        layouts, self._new_layouts = self._new_layouts, []
        leaves = [(owner, *pair) for owner, layout in layouts for pair in layout.leaves.items()]
        branches = (leaf for *_, leaf in leaves if type(leaf) is objects.Branch)
        self.outside.own.update(id(branch.holder) for branch in branches)
        for owner, path, leaf in leaves:
            is_attribute = owner == SELF and len(path) > 1 and path[0] == "attributes"
            value = type(leaf.holder) if type(leaf) is objects.Branch else leaf
            if value is types.FunctionType:
                self.outside.codes.add(leaf.holder.__code__)
            label = next((part for part in reversed(path) if isinstance(part, str)), "state")
            self._reach(label, value, path[1] if is_attribute else None)

    def _widen(self, owner: Owner, path: objects.Path, new: Any) -> None:
        """Make a number that has changed a slot: an `int` one, or a `float` one if need be."""
        if self.variables.get((owner, path)) is float:
            return
        known = [old.leaves[path] for old in self.layouts[owner] if old.forms.get(path) is NUMBER]
        if self.in_use and (owner, path) not in self.variables:
            first = self.layouts[owner][0].leaves.get(path, 0)
            if not all(value is new or _same_number(value, first) for value in known):
                reason = f"begins to change `{path[-1]}` in mid-run, and no slot has kept it."
                raise Refusal("python-counter", reason, "Build the port with these options.")
        fractional = any(
            isinstance(value, float) or not (is_followed(value) or type(plain(value)) is int)
            for value in (new, *known)
        )
        self.variables[owner, path] = float if fractional else int

    def _find_owned(self, settings: GroupOptions, given: list[ParamGroup]) -> bool:
        """Find the options that the run has set. Returns whether any was the user's till now."""
        groups, taken_over = self.instance.original.param_groups, False
        for index, (group, before) in enumerate(zip(groups, given, strict=True)):
            options, both = settings.options[index], group.keys() & before.keys()
            for name in (group.keys() | before.keys()) - {"params"}:
                kept = name in both and calls.same_option(group[name], before[name])
                if kept or (index, name) in self.traits.owned:
                    continue
                if id(options.get(name)) in self.foreign() and type(group.get(name)) is list:
                    raise changes_outside(f"the list that it was given as `{name}`")
                self.traits.owned.add((index, name))
                if name in before:
                    taken_over, layouts = True, self.layouts[Owner("group", index)]
                    values = followed_options(index, options, lambda key, _: settings.values[key])
                    for phase, layout in enumerate(layouts):
                        children = layout.tree.children | {name: objects.take(values[name], set())}
                        wider = StateLayout.of(self.instance, objects.Branch({}, children))
                        layouts[phase] = wider._replace(aliases=layout.aliases)
        return taken_over

    def _track_aliases(self, layouts: Mapping[Owner, StateLayout]) -> None:
        """Slots share no memory, which matters as soon as an alias is written in place."""
        self._aliased |= overlapping(self.instance, layouts)
        if clash := self._aliased & self._overwritten:
            name = min(str(path[-1]) for _, path in clash)
            reason = f"changes `{name}` in place, which shares its memory with other state."
            raise Refusal("replaced-state", reason, "Give each its own tensor, with `clone()`.")

    def _counts_steps(self, before: Key | None, after: Node | None, stepped: bool) -> bool:
        if after is None:
            return before is None and not stepped
        leaf = None if before is None else self.graph.leaf(before)
        if after is leaf or not after.is_scalar:
            return after is leaf and not stepped
        if leaf is None:
            return is_constant(after, stepped)
        if (after, leaf) not in self._counts:
            self._counts[after, leaf] = adds_one(after, leaf)
        return stepped and self._counts[after, leaf]


def zero(graph: Graph, key: Key) -> Node:
    if isinstance(key.kind, TensorKind):
        return graph.fill(graph.const(0), key.kind)
    return graph.const(0)


def _working_kind(param: Tensor) -> TensorKind:
    dtype = working_dtype(param.dtype) if param.is_floating_point() else param.dtype
    return TensorKind(tuple(param.shape), dtype)


def _refuse_branch(fork: Fork, owner: Any) -> bool:
    raise Refusal("host-read", "branches on the values of the weights.")


def _same_number(one: Any, other: Any) -> bool:
    if is_followed(one) or is_followed(other):
        return False
    return bool(one == other or (one != one and other != other))
