"""Runs the original from every phase and down both sides of every branch, and merges the runs."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from samestep.porting.capture.calls import GroupOptions, MethodCall
from samestep.porting.capture.layouts import COMMON_COUNT, COUNT, RAISES, phase_key
from samestep.porting.capture.machine import Machine, Retrace
from samestep.porting.ir.graph import VARYING, Key, Node, Owner, evaluate, in_order
from samestep.porting.ir.merging import Conditions, Entangled, Merger, agrees
from samestep.porting.tracing import masking, watching
from samestep.porting.tracing.branching import Branching, Fork
from samestep.porting.tracing.recording import NO_CLOSURE, NeedsNoClosure
from samestep.porting.tracing.refusal import Refusal, blaming
from samestep.utils.callers import NOWHERE, Site, is_user_code, raising_site

_LEVELS = ("self", "group", "param")
_MOST_RUNS = 600
_TRIALS = 6
_ONE_SIDED = "Compute both cases, and choose with `torch.where`."


@dataclass
class Capture:
    """One call of the original, as a branch-free graph.

    Attributes:
        present: the parameters that have a gradient.
        outputs: the new value of each weight and slot that the call may change, and of the flags
            that say whether it raises.
        dropped: the parameters whose gradients the call sets to None.
        guards: the values of expressions of the options, for which the capture is valid.
        needs_common_start: valid only while all parameters take their first step together.
        branches: the lines whose two sides were merged.
        closure_refusal: why the capture is not valid for a step that is given a closure.
    """

    present: frozenset[int]
    outputs: dict[Key, Node] = field(default_factory=dict)
    dropped: frozenset[int] = frozenset()
    guards: dict[Node, Any] = field(default_factory=dict)
    needs_common_start: bool = False
    branches: set[Site] = field(default_factory=set)
    closure_refusal: Refusal | None = None


class _Side(NamedTuple):
    outputs: dict[Key, Node]
    conditions: dict[tuple[Fork, int | None, int | None], Node]


class _Raised(NamedTuple):
    """A side on which the original has no step to take."""

    site: Site
    error: BaseException


class _Entanglement(Refusal):
    def __init__(self, site: Site) -> None:
        reason = "has a branch at which the side that one parameter takes changes what others get."
        super().__init__("host-read", reason, _ONE_SIDED, site)


def capture(
    machine: Machine, calls: Sequence[MethodCall], settings: GroupOptions
) -> dict[MethodCall, Capture]:
    """Capture `calls` together, since each may lead to phases that the others must start from."""
    explorers: list[_Explorer] = []
    groups_agree = False
    while True:
        explorers = explorers or [_Explorer(machine, c, settings, groups_agree) for c in calls]
        try:
            version, captures = machine.version, {}
            for explorer in explorers:
                with blaming(explorer.call.method):
                    explorer.explore_new_starts()
            if machine.version != version:
                continue
            for explorer in explorers:
                with blaming(explorer.call.method):
                    captures[explorer.call] = explorer.merged()
            if machine.version == version:
                return captures
        except Retrace:
            explorers = []
        except _Entanglement:
            if groups_agree or len(settings.options) < 2:
                raise
            explorers, groups_agree = [], True


class _Explorer:
    """With `groups_agree`, the capture holds only while all groups take one side of each branch."""

    def __init__(
        self, machine: Machine, call: MethodCall, settings: GroupOptions, groups_agree: bool
    ) -> None:
        self.call, self._machine, self._settings = call, machine, settings
        self._groups_agree = groups_agree
        self._graph, self._capture = machine.graph, Capture(call.present)
        self._sides: dict[tuple[int, ...], _Side | _Raised] = {}
        self._forced: dict[Fork, bool] = {}  # where only one side does not raise
        self._runs, self._has_run = 0, False

    # Phases

    def _depths(self) -> list[int]:
        counts = [(owner.level, len(known)) for owner, known in self._machine.layouts.items()]
        return [max((n for at, n in counts if at == level), default=1) for level in _LEVELS]

    def _phases(self, start: Sequence[int]) -> dict[Owner, int]:
        """All owners of a level are in one phase, or in their last if they have fewer."""
        wanted = dict(zip(_LEVELS, start, strict=True))
        layouts = self._machine.layouts.items()
        return {owner: min(wanted[owner.level], len(known) - 1) for owner, known in layouts}

    def explore_new_starts(self) -> None:
        for start in itertools.product(*map(range, self._depths())):
            phases = self._phases(start)
            if (key := tuple(phases.values())) not in self._sides:
                self._sides[key] = self._explore(phases, {})

    def merged(self) -> Capture:
        side = self._merge_phases(())
        if isinstance(side, _Raised):
            error = side.error.__cause__ if isinstance(side.error, Refusal) else side.error
            assert isinstance(error, Exception)
            raise _failure(error, "fails on plain gradients") from error
        self._capture.outputs = side.outputs
        if masked := [node for node in in_order(side.outputs.values()) if node.op == "masked"]:
            refusal = masking.dynamic_shape("index")
            refusal.site = masked[0].site
            raise refusal
        for trial in range(_TRIALS):
            self._try_mixture(random.Random(trial), mix_phases=trial in (1, 3), closure=trial == 0)
        if self._machine.traits.in_lockstep and self.call.present:
            self._capture.outputs = self._graph.rewritten(side.outputs, self._with_first_count)
        return self._capture

    def _with_first_count(self, node: Node) -> Node:
        if node.op != "input" or node.args[0].path != COMMON_COUNT:
            return node
        return self._graph.leaf(Key(Owner("param", min(self.call.present)), COUNT, node.kind))

    def _merge_phases(self, start: tuple[int, ...]) -> _Side | _Raised:
        if len(start) == len(_LEVELS):
            return self._sides[tuple(self._phases(start).values())]
        level, depth = _LEVELS[len(start)], self._depths()[len(start)]
        layouts = {o: len(known) for o, known in self._machine.layouts.items() if o.level == level}
        merged, failed = None, {}
        for phase in reversed(range(depth)):
            side = self._merge_phases((*start, phase))
            if isinstance(side, _Raised):
                failed[phase] = side
                continue
            tests = [self._is_in(owner, phase) for owner, n in layouts.items() if n > phase + 1]
            merged = side if merged is None else self._merge_phase(tests, side, merged)
        if merged is None:
            return failed[depth - 1]
        for phase, raised in failed.items():
            if not isinstance(raised.error, Refusal):
                owners = [o for o, n in layouts.items() if n > phase and self._takes_part(o)]
                conditions = _by_owner(self._is_in(owner, phase) for owner in owners)
                merged = self._flagged(merged, conditions, raised)
            elif level == "param" and phase == 0:  # a parameter's first step cannot come late
                self._capture.needs_common_start = True
        return merged

    def _takes_part(self, owner: Owner) -> bool:
        return owner.level != "param" or owner.number in self.call.present

    def _merge_phase(self, tests: list[Node], side: _Side, others: _Side) -> _Side:
        if not (self._machine.traits.in_lockstep and tests[0].param is not None):
            with contextlib.suppress(Entangled):
                return self._merge(_by_owner(tests), side, others)
        first = next((test for test in tests if test.param in self.call.present), tests[0])
        self._capture.needs_common_start = True
        return self._merge({(None, None): first}, side, others)

    def _flagged(
        self, side: _Side, conditions: Conditions, raised: _Raised, when: bool = True
    ) -> _Side:
        """`side`, with a flag for `raised` that is set where any of the `conditions` is `when`."""
        graph, outputs = self._graph, dict(side.outputs)
        for owner, condition in conditions.items():
            key = self._machine.flag(*owner, *raised)
            sides = graph.const(1), outputs.get(key, graph.leaf(key))
            outputs[key] = graph.select(condition, *(sides if when else sides[::-1]))
        return _Side(outputs, side.conditions)

    def _is_in(self, owner: Owner, phase: int) -> Node:
        return self._graph.number("eq", self._graph.leaf(phase_key(owner)), phase)

    # Branches

    def _explore(self, phases: Mapping[Owner, int], forced: dict[Fork, bool]) -> _Side | _Raised:
        """Merge all paths that agree with `forced`, unless the original raises on each."""
        met: dict[Fork, None] = {}

        def choose(fork: Fork, owner: Any) -> bool:
            met[fork] = None
            return forced.get(fork, False)

        self._runs += 1
        side = self._run(phases, choose)
        open_forks = [fork for fork in met if fork not in forced]
        if self._runs > _MOST_RUNS:
            reason = "branches on values of the device in more ways than can be followed."
            raise Refusal("host-read", reason, _ONE_SIDED, [*met][-1].site if met else NOWHERE)
        while open_forks:
            fork = open_forks.pop()
            other = self._explore(phases, forced | dict.fromkeys(open_forks, False) | {fork: True})
            live = [run for run in (other, side) if isinstance(run, _Side)]
            tested = {key: node for run in live for key, node in run.conditions.items()}
            conditions = {key[1:]: node for key, node in tested.items() if key[0] == fork}
            if isinstance(side, _Raised) or isinstance(other, _Raised):
                raised: Any = side if isinstance(side, _Raised) else other
                taken = self._forced[fork] = raised is side
                side = self._flagged(live[0], conditions, raised, not taken) if live else side
                continue
            self._capture.branches.add(fork.site)
            try:
                if self._groups_agree and all(param is None for param, _ in conditions):
                    side = self._merge_as_one(fork, list(conditions.values()), other, side)
                else:
                    side = self._merge(conditions, other, side)
            except Entangled:
                raise _Entanglement(fork.site) from None
        return side

    def _merge_as_one(self, fork: Fork, conditions: list[Node], yes: _Side, no: _Side) -> _Side:
        first, *others = conditions
        side = self._merge({(None, None): first}, yes, no)
        reason = "has a branch at which its groups must all take one side, and they do not."
        raised = _Raised(fork.site, Refusal("host-read", reason, "Give them one `lr`.", fork.site))
        for other in others:
            differs = self._graph.number("ne", first, other)
            side = self._flagged(side, {(None, None): differs}, raised)
        return side

    def _run(self, phases: Mapping[Owner, int], choose: Any) -> _Side | _Raised:
        try:
            outputs, recorder = self._machine.run(self.call, self._settings, phases, choose)
        except Retrace:
            raise
        except Exception as error:
            if not _may_be_the_originals(error):
                raise _failure(error, "cannot be followed") from error
            self._capture.guards |= self._machine.recorder.guards
            if _is_deliberate(error):
                return _Raised(raising_site(error, is_user_code), error)
            refusal = _failure(error, "fails on these values")
            refusal.__cause__ = error
            return _Raised(refusal.site, refusal)
        self._capture.guards |= recorder.guards
        params = self._machine.instance.params
        dropped = frozenset(index for index in self.call.present if params[index].grad is None)
        if self._has_run and dropped != self._capture.dropped:
            raise Refusal("python-state", "sets a gradient to None in some steps, and not in all.")
        self._capture.dropped, self._has_run = dropped, True
        return _Side(outputs, {decision[:3]: node for node, decision in recorder.decisions.items()})

    def _merge(self, conditions: Conditions, yes: _Side, no: _Side) -> _Side:
        merger, leaf = Merger(self._graph, conditions), self._graph.leaf
        outputs = {}
        for key in no.outputs | yes.outputs:
            old = leaf(key)
            pair = yes.outputs.get(key, old), no.outputs.get(key, old)
            try:
                outputs[key] = merger.merge(*pair, old.param, old.group)
            except Entangled:
                if key.path[0] != RAISES:
                    raise
                outputs[key] = self._on_any_side(conditions.values(), *pair, old)
        # A condition further out may be tested after this one, for a later parameter.
        tested = no.conditions | yes.conditions
        for test in yes.conditions.keys() & no.conditions.keys():
            with contextlib.suppress(Entangled):
                tested[test] = merger.merge(yes.conditions[test], no.conditions[test], *test[1:])
        return _Side(outputs, tested)

    def _on_any_side(self, conditions: Iterable[Node], yes: Node, no: Node, clear: Node) -> Node:
        """A flag that is set if it is on a side which some parameter takes."""
        graph = self._graph
        for condition in conditions:
            clear = graph.number("max", clear, graph.select(condition, yes, no))
        return clear

    # The test of the merge

    def _try_mixture(self, rng: random.Random, mix_phases: bool, closure: bool) -> None:
        """Run with each parameter going its own way, which the merged graph must predict."""
        machine, capture, graph = self._machine, self._capture, self._graph
        mix_phases &= not machine.traits.in_lockstep
        if not (mix_phases or closure or capture.branches):
            return
        starts = map(self._phases, itertools.product(*map(range, self._depths())))
        phases = [p for p in starts if isinstance(self._sides[tuple(p.values())], _Side)][-1]
        for owner, layouts in machine.layouts.items() if mix_phases else ():
            if owner.level != "self":
                phases[owner] = rng.randrange(len(layouts))

        last: dict[Fork, list[bool]] = {}

        def choose(fork: Fork, owner: Any) -> bool:
            sides = last.setdefault(fork, [])
            if sides and self._groups_agree and owner[0] is None:
                return sides[0]
            # The second goes another way than the first, so that even two are surely mixed.
            side = not sides[0] if len(sides) == 1 else rng.random() < 0.5
            sides.append(self._forced.get(fork, side))
            return sides[-1]

        closure &= self.call.method == "step"
        try:
            outputs, recorder = machine.run(self.call, self._settings, phases, choose, closure)
        except Retrace:
            raise
        except Exception:  # the original cannot go that way
            return
        except NeedsNoClosure as refusal:
            capture.closure_refusal = refusal.with_traceback(None)
            return
        known = {node: decision.taken for node, decision in recorder.decisions.items()}
        for owner, layouts in machine.layouts.items():
            known |= {self._is_in(owner, n): n == phases[owner] for n in range(len(layouts) - 1)}

        def outcome(condition: Node) -> bool | None:
            if condition.level == VARYING:
                return known.get(condition)
            return bool(evaluate([condition], self._settings.values)[0])

        keys = [key for key in outputs | capture.outputs if key.path[0] != RAISES]
        merged = {key: capture.outputs.get(key) or graph.leaf(key) for key in keys}
        run = {key: outputs.get(key) or graph.leaf(key) for key in keys}
        if agrees(graph, merged, run, outcome):
            return
        if mix_phases:
            capture.needs_common_start = True
        elif closure:
            self._try_mixture(random.Random(0), mix_phases=False, closure=False)
            reason = "takes another step when it is given a closure."
            capture.closure_refusal = Refusal("python-state", reason, NO_CLOSURE)
        else:
            raise _Entanglement(min(capture.branches))


def _by_owner(conditions: Iterable[Node]) -> Conditions:
    return {(condition.param, condition.group): condition for condition in conditions}


def _is_deliberate(error: Exception) -> bool:
    """Whether the original's own `raise` or `assert` made `error`, or a check that it asked for."""
    frame, offset = _origin(error)
    operation, _ = watching.instruction_at(frame.f_code, offset)
    ours = frame.f_code is Branching.raise_if.__code__
    return ours or (operation == "RAISE_VARARGS" and is_user_code(frame.f_code.co_filename))


def _may_be_the_originals(error: Exception) -> bool:
    """Whether `error` may be the original's own bug. Only a step that meets it is then refused."""
    missing = isinstance(error, LookupError | NameError | ZeroDivisionError)
    unset = isinstance(error, AttributeError) and "'Number'" not in str(error)
    is_users = is_user_code(_origin(error)[0].f_code.co_filename)
    return _is_deliberate(error) or (is_users and (missing or unset or "NoneType" in str(error)))


def _origin(error: Exception) -> tuple[FrameType, int]:
    last: Any = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    return last.tb_frame, last.tb_lasti


def _failure(error: Exception, what: str) -> Refusal:
    message = " ".join(str(error).split())[:300].rstrip(".")
    reason = f"{what}: {type(error).__name__}: {message}."
    return Refusal("operation", reason, site=raising_site(error, is_user_code))
