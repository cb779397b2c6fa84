"""Takes an original through all the stages, once for each way in which it is called."""

from __future__ import annotations

import copy
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from samestep.engine.gradients.prepared_models import left_alone
from samestep.engine.precision import collector_paused
from samestep.engine.rules.schedules import ParamGroup
from samestep.porting.capture import exploring
from samestep.porting.capture.calls import GroupOptions, MethodCall
from samestep.porting.capture.instances import ConstructorArgs, followed_options
from samestep.porting.capture.layouts import RATE
from samestep.porting.capture.machine import Machine, Traits
from samestep.porting.capture.slots import SlotTable, constant_in
from samestep.porting.ir.graph import SELF, Key, Owner
from samestep.porting.lowering import verification
from samestep.porting.lowering.program import Program
from samestep.porting.tracing.branching import IndexesByCount
from samestep.porting.tracing.objects import sketch
from samestep.porting.tracing.refusal import Refusal, reported
from samestep.state.slots import working_dtype

R = TypeVar("R")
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
        gap: the largest that verification has found.
        only_clears: whether the original's `zero_grad` is known to do no more than torch's.
    """

    def __init__(self, recipe: ConstructorArgs, habits: Traits) -> None:
        import torch._dynamo  # noqa: F401  # torch.optim would import it in mid-recording

        self.recipe, self.gap = recipe, 0.0
        self._guarded(lambda: self._start(habits))
        self._programs: dict[Hashable, list[Program]] = {}
        self._rules: dict[Hashable, Any] = {}
        self._separable: weakref.WeakKeyDictionary[Program, bool] = weakref.WeakKeyDictionary()
        self._patterns_met = 0
        self.only_clears = False

    def _start(self, habits: Traits) -> None:
        recipe = self.recipe
        self.machine = Machine(recipe, recipe.params, habits)
        self.table, self._version = SlotTable(self.machine), self.machine.version
        self._small: Machine | None = None
        recipe.built = recipe.built or self.machine.instance.built
        if recipe.built != self.machine.instance.built and not recipe.lenient:
            reason = "must be captured again, but something that its constructor read has changed."
            raise Refusal("python-state", reason, "Leave the constructor's arguments as they are.")

    def settings(
        self, groups: Sequence[ParamGroup], scheduled: Iterable[Key] = ()
    ) -> tuple[GroupOptions, Hashable]:
        """The groups' options as a capture takes them, and all among them that is no number."""
        first, owned = self.machine.first_groups, self.machine.habits.owned
        options = [
            {k: v for k, v in (first[n] | group).items() if k != "params" and (n, k) not in owned}
            for n, group in enumerate(groups)
        ]
        values: dict[Key, Any] = {}
        shaping = [followed_options(*it, values.__setitem__) for it in enumerate(options)]
        # Schedulers change the rate in every step, which must not cost the host any work.
        on_device = frozenset(
            [*scheduled, *(k for k, v in values.items() if k.path == RATE or torch.is_tensor(v))]
        )
        frozen = frozenset(n for n, it in enumerate(self.recipe.params) if not it.requires_grad)
        values = {key: _on_host(value) for key, value in values.items()}
        return GroupOptions(options, values, on_device, frozen), sketch(shaping)

    def program(
        self, call: MethodCall, settings: GroupOptions, shaping: Hashable, float64: bool
    ) -> Program:
        """A verified program. `shaping` stands for all the options that are not numbers."""
        key = shaping, settings.on_device, settings.frozen, float64
        known = self._programs.get((call, key), ())
        if found := run_in_clean_thread(
            lambda: next((it for it in known if it.holds(settings.values)), None)
        ):
            return found
        if (
            call.method == "step"
            and self._patterns_met >= _PATTERNS_BEFORE_PROBING
            and self._spans_the_groups(call)
        ):
            whole = self.program(MethodCall("step", self.trainable), settings, shaping, float64)
            if whole not in self._separable:
                self._separable[whole] = self._guarded(lambda: self._is_separable(whole, settings))
            if self._separable[whole] and whole.table is self.table:
                return whole
        self._patterns_met += call.method == "step" and frozenset() < call.present < self.trainable
        programs = self._guarded(lambda: self._verified(call, settings, float64))
        for each, program in programs.items():
            self._programs.setdefault((each, key), []).insert(0, program)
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
        return call.present != trainable and {*map(group_of, call.present)} == {
            *map(group_of, trainable)
        }

    def _is_separable(self, whole: Program, settings: GroupOptions) -> bool:
        """Whether a missing gradient only leaves out its own parameter, so one program serves."""
        trainable, outputs = self.trainable, whole.capture.outputs
        groups = [[n for n in it if n in trainable] for it in self.machine.instance.members]
        halves = [frozenset(n for it in groups for n in it[start::2] or it) for start in (0, 1)]
        probes = exploring.capture(
            self.machine, [MethodCall("step", it) for it in halves], settings
        )
        return (
            not whole.grad_writes
            and whole.check is None
            and not whole.capture.dropped
            and self.machine.version == self._version
            and all(
                probe.outputs
                == {
                    key: node
                    for key, node in outputs.items()
                    if key.owner.level != "param" or key.owner.number in probe.present
                }
                for probe in probes.values()
            )
        )

    def is_for(self, recipe: ConstructorArgs) -> bool:
        """Whether the user has changed no more than options."""
        params, members = recipe.params, recipe.members
        machine = self.machine
        return (
            members == machine.instance.members
            and [tuple(param.shape) for param in params] == [it.shape for it in machine.kinds]
            and [working_dtype(p.dtype) for p in params]
            == [working_dtype(it.dtype) for it in machine.kinds]
            and sketch(recipe.attributes) == sketch(self.recipe.attributes)
            and recipe.strays == self.recipe.strays
        )

    def restarted(self, old: Pipeline) -> list[tuple[Owner, str]]:
        """The slots that start from another value than in `old`, since the user has set one."""
        edits = [sketch(it.recipe.attributes) for it in (old, self)]
        before, now = old.table.initial, self.table.initial
        return [
            (owner, name)
            for owner, names in (self.table.names.items() if edits[0] != edits[1] else ())
            for key, name in names.items()
            if key in before and repr(constant_in(before[key])) != repr(constant_in(now[key]))
        ]

    def require_continues(self, old: Pipeline) -> None:
        """Raise a `PortabilityError` unless the slots of `old` mean the same here."""
        changed = [
            k
            for k, v in self.recipe.attributes.items()
            if old.recipe.attributes.get(k, self) is not v
        ]
        variables = {path[1] for owner, path in old.machine.variables if owner == SELF}
        renumbered = any(
            [*old.machine.slots_in(owner, a)] != [*self.machine.slots_in(owner, b)]
            and old.machine.kinds == self.machine.kinds[: len(old.machine.kinds)]
            for owner, layouts in old.machine.layouts.items()
            for a, b in zip(layouts, self.machine.layouts.get(owner, ()), strict=False)
        )
        if renumbered or variables.intersection(changed) or self.restarted(old):
            reason = "This change gives its state another form or value in mid-run."
            with reported(self.recipe.kind):
                raise Refusal("python-state", reason, "Make it before the first step.")

    @property
    def attributes(self) -> dict[str, Any]:
        """Those that the original's constructor left."""
        return self.machine.layouts[SELF][0].tree.children["attributes"].children

    def attribute(self, name: str, shared: Mapping[str, Tensor]) -> Any:
        """One of the original's: its value if that never changes, or else its slot."""
        path = ("attributes", name)
        if slots := [it for key, it in self.table.names[SELF].items() if key.path == path]:
            return shared[slots[0]]
        values = [it.leaves.get(path, self) for it in self.machine.layouts[SELF]]
        is_plain = isinstance(values[0], bool | int | float | str | None)
        if (is_plain or id(values[0]) in self.machine.foreign()) and len(
            {*map(sketch, values)}
        ) == 1:
            return values[0]
        if (
            values[0] is self
            and not hasattr(getattr(self.recipe.kind, name, len), "__get__")
            and not callable(getattr(self.recipe.kind, name, len))
        ):
            return getattr(self.recipe.kind, name)
        why = " Its slots are in `state_store.shared`, and an object that you pass stays yours."
        absent = f"The port of {self.recipe.kind.__name__} has no attribute {name!r}."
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
        return any(("attributes", name) in it.leaves for it in self.machine.layouts[SELF])

    def _guarded(self, work: Callable[[], R]) -> R:
        def run() -> R:
            with _ONE_AT_A_TIME, collector_paused(), left_alone(), reported(self.recipe.kind):
                return work()

        return run_in_clean_thread(run)

    def captured(
        self, calls: Sequence[MethodCall], settings: GroupOptions
    ) -> dict[MethodCall, exploring.Capture]:
        """Capture `calls`, and with them whatever else leads to a phase."""
        modes = [
            MethodCall(name) for name in MODES if callable(getattr(self.recipe.kind, name, None))
        ]
        while True:
            try:
                return exploring.capture(
                    self.machine, [*dict.fromkeys([*modes[::-1], *calls])], settings
                )
            except IndexesByCount as indexing:
                habits = self.machine.habits
                if self.machine.in_use or habits.in_lockstep:
                    reason = "uses a number that changes from step to step as an index."
                    raise Refusal("host-read", reason, site=self.machine.graph.site) from None
                habits.has_tables, habits.in_lockstep = True, indexing.is_own
                habits.miscounting.clear()
                habits.irregular.clear()
                self._start(habits)

    def _verified(
        self, call: MethodCall, settings: GroupOptions, float64: bool
    ) -> dict[MethodCall, Program]:
        step = call if call.method == "step" else MethodCall("step", self.trainable)
        captures, machine = self.captured([call, step], settings), self.machine
        others = sorted(captures.keys() - {step}, key=lambda it: (it.method in MODES, it.method))
        if machine.version != self._version:
            self.table, self._version, self._programs = SlotTable(machine), machine.version, {}
        programs = self._lowered(machine, self.table, captures, settings, float64)

        tried = programs
        if (shapes := verification.miniature(self.recipe.params)) is not None:
            machine = self._small = self._small or Machine(
                self.recipe, shapes, copy.deepcopy(machine.habits)
            )
            captures = exploring.capture(machine, list(captures), settings)
            tried = self._lowered(machine, SlotTable(machine), captures, settings, float64)
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # its warnings would be about our random numbers
            trial = verification.Verifier(machine, settings, tried)
            trial.run(step, others)
            self.gap = max(self.gap, trial.gap)
        return programs

    @property
    def trainable(self) -> frozenset[int]:
        """The parameters that the engine would update, if they had gradients."""
        params, grouped = self.recipe.params, self.machine.graph.group_of
        return frozenset(n for n in grouped if params[n].is_floating_point() and params[n].numel())

    def _lowered(
        self,
        machine: Machine,
        table: SlotTable,
        captures: dict[MethodCall, exploring.Capture],
        settings: GroupOptions,
        float64: bool,
    ) -> dict[MethodCall, Program]:
        return {
            call: Program(machine, table, it, settings.values, float64, self._rules)
            for call, it in captures.items()
        }


def _on_host(value: Any) -> float:
    """An option's value, or a likely one where reading it would stall the device."""
    if not isinstance(value, Tensor):
        return float(value)
    return run_in_clean_thread(lambda: float(value)) if value.is_cpu else 0.01
