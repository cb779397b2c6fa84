"""Takes an optimizer through capture, lowering and verification, and caches the programs."""

from __future__ import annotations

import copy
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from samestep.engine.gradients.prepared_models import without_averaging
from samestep.engine.precision import gc_paused
from samestep.engine.rules.schedules import ParamGroup
from samestep.porting.capture import exploring
from samestep.porting.capture.calls import GroupOptions, MethodCall
from samestep.porting.capture.instances import ConstructorArgs, followed_options
from samestep.porting.capture.layouts import LR
from samestep.porting.capture.machine import Machine, Traits
from samestep.porting.capture.slots import SlotTable
from samestep.porting.ir.graph import SELF, Key, Node, Owner, constant_in
from samestep.porting.lowering import verification
from samestep.porting.lowering.program import Program
from samestep.porting.tracing.branching import IndexesByCount
from samestep.porting.tracing.objects import sketch
from samestep.porting.tracing.refusal import Refusal, reported
from samestep.state.slots import working_dtype

R = TypeVar("R")
Programs = dict[MethodCall, Program]
MODES = ("eval", "train")
_KEPT_PROGRAMS = 32
_PATTERNS_BEFORE_PROBING = 1  # of missing gradients. Frozen parameters make just one.
_ONE_AT_A_TIME = threading.Lock()  # a recording rebinds names in the original's module


def run_in_clean_thread(function: Callable[[], R]) -> R:
    """Call `function` in a thread of its own, where none of the caller's modes is in force."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class Pipeline:
    """The programs of one optimizer, for as long as its groups have the same parameters.

    Attributes:
        gap: the largest error that verification has found, as a share of a step.
        only_clears: whether the original's `zero_grad` is known to do no more than torch's.
    """

    def __init__(self, ctor: ConstructorArgs, traits: Traits) -> None:
        import torch._dynamo  # noqa: F401  # torch.optim would import it in mid-recording

        self.ctor, self.gap = ctor, 0.0
        self._guarded(lambda: self._start(traits))
        self._programs: dict[Hashable, list[Program]] = {}
        self._rules: dict[Hashable, Any] = {}
        self._separable: weakref.WeakKeyDictionary[Program, bool] = weakref.WeakKeyDictionary()
        self._patterns_met = 0
        self.only_clears = False

    def _start(self, traits: Traits) -> None:
        ctor = self.ctor
        self.machine = Machine(ctor, ctor.params, traits)
        self.table, self._version = SlotTable(self.machine), self.machine.version
        self._small: Machine | None = None
        ctor.built = ctor.built or self.machine.instance.built
        if ctor.built != self.machine.instance.built and not ctor.lenient:
            reason = "must be captured again, but something that its constructor read has changed."
            raise Refusal("python-state", reason, "Leave the constructor's arguments as they are.")

    def settings(
        self, groups: Sequence[ParamGroup], scheduled: Iterable[Key] = ()
    ) -> tuple[GroupOptions, Hashable]:
        """The groups' options as a capture takes them, and a sketch of the non-numeric ones."""
        first, unowned = self.machine.first_groups, self.machine.traits.unowned
        options = [unowned(n, first[n] | group) for n, group in enumerate(groups)]
        values: dict[Key, Any] = {}
        structure = [followed_options(*pair, values.__setitem__) for pair in enumerate(options)]
        # Schedulers change `lr` in every step, which must not cost the host any work.
        changing = (k for k, v in values.items() if k.path == LR or torch.is_tensor(v))
        on_device = frozenset([*scheduled, *changing])
        frozen = frozenset(n for n, param in enumerate(self.ctor.params) if not param.requires_grad)
        values = {key: _on_host(value) for key, value in values.items()}
        return GroupOptions(options, values, on_device, frozen), sketch(structure)

    def program(
        self, call: MethodCall, settings: GroupOptions, structure: Hashable, float64: bool
    ) -> Program:
        """A verified program. `structure` stands for all the options that are not numbers."""
        key = structure, settings.on_device, settings.frozen, float64
        known = self._programs.get((call, key), ())
        valid = (program for program in known if program.holds(settings.values))
        if found := run_in_clean_thread(lambda: next(valid, None)):
            return found
        should_probe = call.method == "step" and self._patterns_met >= _PATTERNS_BEFORE_PROBING
        if should_probe and self._spans_the_groups(call):
            whole = self.program(MethodCall("step", self.trainable), settings, structure, float64)
            if whole not in self._separable:
                self._separable[whole] = self._guarded(lambda: self._is_separable(whole, settings))
            if self._separable[whole] and whole.table is self.table:
                return whole
        self._patterns_met += call.method == "step" and frozenset() < call.present < self.trainable
        programs = self._guarded(lambda: self._verified(call, settings, float64))
        for captured_call, program in programs.items():
            self._programs.setdefault((captured_call, key), []).insert(0, program)
        while len(self._programs) > _KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return programs[call]

    def table_for(self, settings: GroupOptions) -> SlotTable:
        """The slots of a step, which is neither lowered nor verified."""
        self._guarded(lambda: self.captured([MethodCall("step", self.trainable)], settings))
        return self._guarded(lambda: SlotTable(self.machine))

    def require_only_clears(self, settings: GroupOptions) -> None:
        """Refuse a `zero_grad` of the original's own that does more than torch's."""
        call = MethodCall("zero_grad", self.trainable)

        def check() -> None:
            if self.captured([call], settings)[call].outputs:
                reason = "has a `zero_grad` that does more than clear gradients."
                raise Refusal("python-state", reason, "Move that into `step`, or another method.")

        self._guarded(check)
        self.only_clears = True

    def _spans_the_groups(self, call: MethodCall) -> bool:
        """Whether some gradients are missing, but no group is left without any."""
        group_of, trainable = self.machine.graph.group_of.get, self.trainable
        groups = {*map(group_of, call.present)}
        return call.present != trainable and groups == {*map(group_of, trainable)}

    def _is_separable(self, whole: Program, settings: GroupOptions) -> bool:
        """Whether a missing gradient only leaves out its own parameter, so one program serves."""
        trainable, outputs = self.trainable, whole.capture.outputs
        groups = [[n for n in group if n in trainable] for group in self.machine.instance.members]
        halves = [frozenset(n for group in groups for n in group[i::2] or group) for i in (0, 1)]
        calls = [MethodCall("step", half) for half in halves]
        probes = exploring.capture(self.machine, calls, settings).values()

        def restricted(present: frozenset[int]) -> dict[Key, Node]:
            kept = (k for k in outputs if k.owner.level != "param" or k.owner.number in present)
            return {key: outputs[key] for key in kept}

        return (
            not (whole.grad_writes or whole.check or whole.capture.dropped)
            and self.machine.version == self._version
            and all(probe.outputs == restricted(probe.present) for probe in probes)
        )

    def is_for(self, ctor: ConstructorArgs) -> bool:
        """Whether the user has changed no more than options."""
        before = [(kind.shape, working_dtype(kind.dtype)) for kind in self.machine.kinds]
        return (
            ctor.members == self.machine.instance.members
            and [(tuple(p.shape), working_dtype(p.dtype)) for p in ctor.params] == before
            and sketch(ctor.attributes) == sketch(self.ctor.attributes)
            and ctor.strays == self.ctor.strays
        )

    def restarted(self, old: Pipeline) -> list[tuple[Owner, str]]:
        """The slots that start from another value than in `old`, since the user has set one."""
        edits = [sketch(pipeline.ctor.attributes) for pipeline in (old, self)]
        before, now = old.table.initial, self.table.initial
        return [
            (owner, name)
            for owner, names in (self.table.names.items() if edits[0] != edits[1] else ())
            for key, name in names.items()
            if key in before and repr(constant_in(before[key])) != repr(constant_in(now[key]))
        ]

    def require_continues(self, old: Pipeline) -> None:
        """Raise a `PortabilityError` unless the slots of `old` mean the same here."""
        before = old.ctor.attributes
        changed = [k for k, v in self.ctor.attributes.items() if before.get(k, self) is not v]
        variables = {path[1] for owner, path in old.machine.variables if owner == SELF}
        renumbered = any(
            [*old.machine.slots_in(owner, a)] != [*self.machine.slots_in(owner, b)]
            and old.machine.kinds == self.machine.kinds[: len(old.machine.kinds)]
            for owner, layouts in old.machine.layouts.items()
            for a, b in zip(layouts, self.machine.layouts.get(owner, ()), strict=False)
        )
        if renumbered or variables.intersection(changed) or self.restarted(old):
            reason = "has been changed in mid-run so that its state takes another form or value."
            with reported(self.ctor.kind):
                raise Refusal("python-state", reason, "Make that change before the first step.")

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that the original's constructor left."""
        return self.machine.layouts[SELF][0].tree.children["attributes"].children

    def attribute(self, name: str, shared: Mapping[str, Tensor]) -> Any:
        """An attribute of the original: its value if that never changes, or else its slot."""
        path, cls = ("attributes", name), self.ctor.kind
        if slots := [slot for key, slot in self.table.names[SELF].items() if key.path == path]:
            return shared[slots[0]]
        values = [layout.leaves.get(path, self) for layout in self.machine.layouts[SELF]]
        is_plain = isinstance(values[0], bool | int | float | str | None)
        is_readable = is_plain or id(values[0]) in self.machine.foreign()
        if is_readable and len({*map(sketch, values)}) == 1:
            return values[0]
        member = getattr(cls, name, len)  # a function, if there is none
        if values[0] is self and not (hasattr(member, "__get__") or callable(member)):
            return member
        why = " The port keeps it in `state_store.shared`, unless it is an object that you passed."
        absent = f"The port of {cls.__name__} has no attribute {name!r}."
        raise AttributeError(absent + why * self.has_attribute(name))

    def slot_for(self, name: str, value: Any) -> str | None:
        """The one slot that holds an attribute in every phase, if `value` is a number like it."""
        path, machine = ("attributes", name), self.machine
        keys = {machine.slots_in(SELF, layout).get(path) for layout in machine.layouts[SELF]}
        if len(keys) > 1 or (key := keys.pop()) not in self.table.names[SELF]:
            return None
        is_scalar = isinstance(value, Tensor) and not value.ndim
        fits = key.kind in (int, float) and (is_scalar or type(value) in (int, key.kind))
        return self.table.names[SELF][key] if fits else None

    def has_attribute(self, name: str) -> bool:
        return any(("attributes", name) in layout.leaves for layout in self.machine.layouts[SELF])

    def _guarded(self, work: Callable[[], R]) -> R:
        def run() -> R:
            with _ONE_AT_A_TIME, gc_paused(), without_averaging(), reported(self.ctor.kind):
                return work()

        return run_in_clean_thread(run)

    def captured(
        self, calls: Sequence[MethodCall], settings: GroupOptions
    ) -> dict[MethodCall, exploring.Capture]:
        """Capture `calls`, and with them whatever else leads to a phase."""
        modes = (name for name in MODES[::-1] if callable(getattr(self.ctor.kind, name, None)))
        calls = list(dict.fromkeys([*map(MethodCall, modes), *calls]))
        while True:
            try:
                return exploring.capture(self.machine, calls, settings)
            except IndexesByCount as indexing:
                traits = self.machine.traits
                if self.machine.in_use or traits.in_lockstep:
                    reason = "uses a number that changes from step to step as an index."
                    raise Refusal("host-read", reason, site=self.machine.graph.site) from None
                traits.has_tables, traits.in_lockstep = True, indexing.is_own
                traits.miscounting.clear()
                traits.irregular.clear()
                self._start(traits)

    def _verified(self, call: MethodCall, settings: GroupOptions, float64: bool) -> Programs:
        step = call if call.method == "step" else MethodCall("step", self.trainable)
        captures, machine = self.captured([call, step], settings), self.machine
        others = sorted(captures.keys() - {step}, key=lambda c: (c.method in MODES, c.method))
        if machine.version != self._version:
            self.table, self._version, self._programs = SlotTable(machine), machine.version, {}

        def lowered(table: SlotTable, captures: Mapping[MethodCall, exploring.Capture]) -> Programs:
            lower = functools.partial(Program, table, settings.values, float64, self._rules)
            return {call: lower(capture) for call, capture in captures.items()}

        programs = tried = lowered(self.table, captures)
        if (shapes := verification.miniature(self.ctor.params)) is not None:
            self._small = self._small or Machine(self.ctor, shapes, copy.deepcopy(machine.traits))
            captures = exploring.capture(self._small, list(captures), settings)
            tried = lowered(SlotTable(self._small), captures)
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the original's would be about our random inputs
            verifier = verification.Verifier(settings, tried)
            verifier.run(step, others)
            self.gap = max(self.gap, verifier.gap)
        return programs

    @property
    def trainable(self) -> frozenset[int]:
        """The parameters that the engine would update, if they had gradients."""
        params, grouped = self.ctor.params, self.machine.graph.group_of
        return frozenset(n for n in grouped if params[n].is_floating_point() and params[n].numel())


def _on_host(value: Any) -> float:
    """An option's value, or a likely one where reading it would stall the device."""
    if not isinstance(value, Tensor):
        return float(value)
    return run_in_clean_thread(lambda: float(value)) if value.is_cpu else 0.01
