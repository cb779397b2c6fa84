"""Runs the original from every phase and down both sides of every branch, and merges the runs."""

from __future__ import annotations

import contextlib
import dis
import itertools
import random
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samestep.backends.findings import NOWHERE, Site
from samestep.porting import masking, objects
from samestep.porting.graph import VARYING, Key, Node, Owner, evaluate, in_order
from samestep.porting.layouts import phase_key
from samestep.porting.machine import Call, Machine, Settings, Widened
from samestep.porting.merging import Conditions, Entangled, Merger, agrees
from samestep.porting.recording import Fork, ReadsLoss
from samestep.porting.refusal import Refusal

_LEVELS = ("self", "group", "param")
_MOST_RUNS = 600
_TRIALS = 4
_ONE_SIDED = "Compute both cases, and choose with `torch.where`."


@dataclass
class Capture:
    """One call of the original, as a branch-free graph.

    Attributes:
        present: the parameters that have a gradient.
        outputs: the new value of each weight and slot that it may change.
        guards: the values of expressions of the options, for which it holds.
        in_step_only: it holds only while all parameters take their first step together.
        branches: the lines whose two sides were merged.
        against_closures: why it does not hold for a step that is given a closure.
    """

    present: frozenset[int]
    outputs: dict[Key, Node] = field(default_factory=dict)
    guards: dict[Node, Any] = field(default_factory=dict)
    in_step_only: bool = False
    branches: set[Site] = field(default_factory=set)
    against_closures: Refusal | None = None


class _Side(NamedTuple):
    outputs: dict[Key, Node]
    conditions: dict[tuple[Fork, int | None, int | None], Node]


def capture(machine: Machine, calls: Sequence[Call], settings: Settings) -> dict[Call, Capture]:
    """Capture `calls` together, since each may lead to phases that the others must start from."""
    explorers = [_Explorer(machine, call, settings) for call in calls]
    while True:
        try:
            version = machine.version
            for explorer in explorers:
                explorer.explore_new_starts()
            if machine.version != version:
                continue
            captures = {it.call: it.merged() for it in explorers}
            if machine.version == version:
                return captures
        except Widened:
            explorers = [_Explorer(machine, call, settings) for call in calls]


class _Explorer:
    def __init__(self, machine: Machine, call: Call, settings: Settings) -> None:
        self.call, self._machine, self._settings = call, machine, settings
        self._graph, self._capture = machine.graph, Capture(call.present)
        self._sides: dict[tuple[int, ...], _Side | None] = {}
        self._forced: dict[Fork, bool] = {}  # where only one side does not raise
        self._error: Exception | None = None
        self._runs = 0

    # Phases

    def _depths(self) -> list[int]:
        layouts = self._machine.layouts.items()
        return [
            max((len(it) for owner, it in layouts if owner.level == level), default=1)
            for level in _LEVELS
        ]

    def _phases(self, start: Sequence[int]) -> dict[Owner, int]:
        """All owners of a level are in one phase, or in their last if they have fewer."""
        wanted = dict(zip(_LEVELS, start, strict=True))
        layouts = self._machine.layouts.items()
        return {owner: min(wanted[owner.level], len(it) - 1) for owner, it in layouts}

    def explore_new_starts(self) -> None:
        for start in itertools.product(*map(range, self._depths())):
            phases = self._phases(start)
            if (key := tuple(phases.values())) not in self._sides:
                self._sides[key] = self._explore(phases, {})

    def merged(self) -> Capture:
        side = self._merge_phases(())
        if side is None:
            assert self._error is not None
            raise _failure(
                self._error, f"`{self.call.method}` fails on plain gradients"
            ) from self._error
        self._capture.outputs = side.outputs
        if masked := [it for it in in_order(side.outputs.values()) if it.op == "masked"]:
            refusal = masking.dynamic_shape("index")
            refusal.site = masked[0].site
            raise refusal
        for trial in range(_TRIALS):
            self._try_mixture(random.Random(trial), mix_phases=trial % 2 == 1, closure=trial == 0)
        return self._capture

    def _merge_phases(self, start: tuple[int, ...]) -> _Side | None:
        if len(start) == len(_LEVELS):
            return self._sides[tuple(self._phases(start).values())]
        level, merged = _LEVELS[len(start)], None
        for phase in reversed(range(self._depths()[len(start)])):
            side = self._merge_phases((*start, phase))
            if side is None or merged is None:
                merged = merged or side
                continue
            owners = [
                o
                for o, it in self._machine.layouts.items()
                if o.level == level and len(it) > phase + 1
            ]
            tests = [self._is_in(owner, phase) for owner in owners]
            try:
                merged = self._merge({(it.param, it.group): it for it in tests}, side, merged)
            except Entangled:
                first = next((it for it in tests if it.param in self.call.present), tests[0])
                merged = self._merge({(None, None): first}, side, merged)
                self._capture.in_step_only = True
        return merged

    def _is_in(self, owner: Owner, phase: int) -> Node:
        return self._graph.number("eq", self._graph.leaf(phase_key(owner)), phase)

    # Branches

    def _explore(self, phases: Mapping[Owner, int], forced: dict[Fork, bool]) -> _Side | None:
        """Merge all paths that agree with `forced`. None if the original raises on each."""
        met: dict[Fork, None] = {}

        def choose(fork: Fork, owner: Any) -> bool:
            met[fork] = None
            return forced.get(fork, False)

        self._runs += 1
        side = self._run(phases, choose)
        open_forks = [fork for fork in met if fork not in forced]
        if self._runs > _MOST_RUNS:
            self._refuse_branching(next(reversed(met), Fork(NOWHERE, 0)))
        while open_forks:
            fork = open_forks.pop()
            other = self._explore(phases, forced | dict.fromkeys(open_forks, False) | {fork: True})
            if side is None or other is None:
                self._forced[fork], side = side is None, side or other
                continue
            tested = other.conditions | side.conditions
            conditions = {key[1:]: node for key, node in tested.items() if key[0] == fork}
            self._capture.branches.add(fork.site)
            try:
                side = self._merge(conditions, other, side)
            except Entangled:
                raise _entangled(fork.site) from None
        return side

    def _refuse_branching(self, fork: Fork) -> None:
        reason = "It branches on values of the device in more ways than can be followed."
        raise Refusal("host-read", reason, _ONE_SIDED, fork.site)

    def _run(self, phases: Mapping[Owner, int], choose: Any) -> _Side | None:
        try:
            outputs, recorder = self._machine.run(self.call, self._settings, phases, choose)
        except Widened:
            raise
        except Exception as error:
            if not _is_the_originals(error):
                raise _failure(error, "It cannot be followed") from error
            self._error = self._error or error
            self._capture.guards |= self._machine.recorder.guards
            return None
        self._capture.guards |= recorder.guards
        return _Side(outputs, {it[:3]: node for node, it in recorder.decisions.items()})

    def _merge(self, conditions: Conditions, yes: _Side, no: _Side) -> _Side:
        merger, leaf = Merger(self._graph, conditions), self._graph.leaf
        outputs = {}
        for key in no.outputs | yes.outputs:
            old = leaf(key)
            pair = yes.outputs.get(key, old), no.outputs.get(key, old)
            outputs[key] = merger.merge(*pair, old.param, old.group)
        # A condition further out may be tested after this one, for a later parameter.
        tested = no.conditions | yes.conditions
        for it in yes.conditions.keys() & no.conditions.keys():
            with contextlib.suppress(Entangled):
                tested[it] = merger.merge(yes.conditions[it], no.conditions[it], *it[1:])
        return _Side(outputs, tested)

    # The test of the merge

    def _try_mixture(self, draws: random.Random, mix_phases: bool, closure: bool) -> None:
        """Run it with each parameter going its own way, which the merged graph must foresee."""
        machine, capture, graph = self._machine, self._capture, self._graph
        if not (mix_phases or closure or capture.branches):
            return
        starts = [
            it
            for it in itertools.product(*map(range, self._depths()))
            if self._sides[tuple(self._phases(it).values())]
        ]
        phases = self._phases(starts[-1])
        for owner, layouts in machine.layouts.items() if mix_phases else ():
            phases[owner] = (
                phases[owner] if owner.level == "self" else draws.randrange(len(layouts))
            )

        def choose(fork: Fork, owner: Any) -> bool:
            return self._forced.get(fork, draws.random() < 0.5)

        closure &= self.call.method == "step"
        try:
            outputs, recorder = machine.run(self.call, self._settings, phases, choose, closure)
        except Widened:
            raise
        except Exception:  # the original cannot go that way
            return
        except ReadsLoss as refusal:
            capture.against_closures = refusal.with_traceback(None)
            return
        known = {node: it.taken for node, it in recorder.decisions.items()}
        for owner, layouts in machine.layouts.items():
            known |= {self._is_in(owner, n): n == phases[owner] for n in range(len(layouts) - 1)}

        def outcome(condition: Node) -> bool | None:
            if condition.level == VARYING:
                return known.get(condition)
            return bool(evaluate([condition], self._settings.values)[0])

        unchanged = {key: graph.leaf(key) for key in outputs | capture.outputs}
        if agrees(graph, unchanged | capture.outputs, unchanged | outputs, outcome):
            return
        if mix_phases:
            capture.in_step_only = True
        elif closure:
            self._try_mixture(random.Random(0), mix_phases=False, closure=False)
            reason = "Its step depends on having a closure, or on something that changes unseen."
            raise Refusal("python-state", reason)
        else:
            raise _entangled(min(capture.branches))


def _entangled(site: Site) -> Refusal:
    reason = "The side that one parameter takes at this branch changes what others get."
    return Refusal("host-read", reason, _ONE_SIDED, site)


def _is_the_originals(error: Exception) -> bool:
    """Whether it would raise this with real values too, so that it has no step to take here."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not objects.is_users(last.tb_frame.f_code.co_filename):
        return False
    deliberate = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    missing = isinstance(error, LookupError | NameError | ZeroDivisionError)
    unset = isinstance(error, AttributeError) and "'Number'" not in str(error)
    return deliberate or missing or unset or "NoneType" in str(error)


def _site(error: BaseException) -> Site:
    frames = traceback.walk_tb(error.__traceback__)
    sites = [Site(frame.f_code.co_filename, line) for frame, line in frames]
    return next((site for site in reversed(sites) if objects.is_users(site.file)), NOWHERE)


def _failure(error: Exception, what: str) -> Refusal:
    message = " ".join(str(error).split())[:300].rstrip(".")
    return Refusal("operation", f"{what}: {type(error).__name__}: {message}.", site=_site(error))
