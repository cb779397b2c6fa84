"""Runs a captured step in the engine, and keeps it current."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from samestep._warnings import warn
from samestep.backends import devices
from samestep.backends.findings import CEREBRAS, XLA, PortabilityError, distinct
from samestep.engine.config import reads_freely, shows_values
from samestep.engine.decision import StepDecision
from samestep.engine.modes import full_precision, lasting_tensors
from samestep.engine.optimizer import Optimizer
from samestep.engine.param_sets import ParamSetStep, SetInputs
from samestep.engine.rules import Rule
from samestep.engine.schedules import ParamGroup
from samestep.engine.sharding.tensors import whole
from samestep.engine.torch_internals import hidden_from_dynamo
from samestep.porting import counts, running, state_dicts
from samestep.porting.graph import Key, Node, Owner, TensorKind, evaluate
from samestep.porting.groups import OwnedOptions, first_groups, plain_options
from samestep.porting.guards import EVERY_NAME
from samestep.porting.instances import Recipe, followed_options
from samestep.porting.layouts import RATE, phase_key
from samestep.porting.machine import Call, Habits, Settings
from samestep.porting.objects import sketch
from samestep.porting.pipeline import Pipeline, apart
from samestep.porting.program import Program
from samestep.porting.refusal import Refusal, as_error
from samestep.porting.routines import Routine, dtype_of
from samestep.porting.slots import SlotTable, constant_in
from samestep.state import changes
from samestep.state.slots import STEP, Slot, is_dtensor

_LATE_GRADIENT = (
    "lets one parameter's count of steps affect the others, and those counts differ.",
    "Give every parameter a gradient in every step, if only zeros.",
)
_MOST_CHANGES = 3  # of what the original reads. Each costs a capture.
#: Attributes that torch's loss scalers and schedulers set, and that the engine answers to.
SET_BY_TORCH = {"found_inf", "grad_scale", "step", "_opt_called"}
#: What a copy makes for itself.
REMADE = {"_counts", "_pipeline", "_program", "_latest", "_laid_out", "_held_by", "_uploads"}
REMADE |= {"_is_trying", "_places", "_group_places"}
_OWN = {"_ours", "_changes", "_counts_differ", "_uncaptured", "_rate", *REMADE}


def overrides(kind: type, method: str) -> bool:
    """Whether a class has its own version of one of torch's methods."""
    return getattr(kind, method) is not getattr(torch.optim.Optimizer, method)


class Captured(Optimizer):
    """Raises a `CaptureError`, before it changes anything, where it cannot follow the original."""

    _original: ClassVar[Any]
    _pipeline: Pipeline
    _program: Program
    _places: dict[Tensor, int]
    _laid_out: object  # the table of slots that the state has been made for
    _held_by: SlotTable | None = None  # the same, even while a new one is in the making
    _uploads: dict[Node, float]

    _ours: set[str] | None = None  # the attributes that are not the user's, once it is built
    _changes = 0
    _counts_differ = False

    def _capture(self, recipe: Recipe) -> tuple[list[ParamGroup], ParamGroup]:
        """Run the constructor, and give the groups and the defaults that it makes."""
        self._recipe, self._habits = recipe, Habits()
        self._counted: set[Key] = set()  # what has followed from the engine's count so far
        self._owned = OwnedOptions()
        self._first_present: frozenset[int] | None = None
        self._slot_names: set[str] = set()  # all that it has ever had
        self._forget()
        self._pipeline = Pipeline(self._recipe, self._habits)
        groups, defaults = first_groups(self._pipeline.machine)
        self._first_defaults = dict(defaults)
        return groups, defaults

    def _refuse(self, refusal: Refusal) -> NoReturn:
        raise as_error(refusal, self._original)

    @property
    def _can_do_without_capture(self) -> bool:
        return False

    # What it declares

    def slots(self, param: Tensor, group: ParamGroup) -> Iterable[Slot]:
        return self._declared(Owner("param", self._places[param]), param)

    def shared_slots(self) -> Iterable[Slot]:
        owners = (owner for owner in self._pipeline.table.names if owner.level != "param")
        return [slot for owner in owners for slot in self._declared(owner, None)]

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        numbers: list[Any] = []
        place = self._group_places.get(id(group["params"]), 0)
        rest = followed_options(
            place, self._options_of(place, group), lambda _, it: numbers.append(it)
        )
        if self.step_config.backend.capabilities.retrace:
            return {"numbers": (*numbers, 0.0)}
        # As a number, all else lets the engine notice a change that a replayed step would miss.
        shaping = sketch((rest, self._attributes(), self._pipeline.machine.outside.change()))
        return {"numbers": (*numbers, float(zlib.crc32(repr(shaping).encode())))}

    def rule_for(self, param: Tensor, group: ParamGroup) -> Rule:
        part = self._program.parts.get(self._places[param])
        return Rule(self.rule) if part is None else part.rule

    def _declared(self, owner: Owner, param: Tensor | None) -> Iterator[Slot]:
        table = self._pipeline.table
        held = self.state_store.shared if param is None else self.state.get(param, {})
        for key, name in table.names.get(owner, {}).items():
            shape = key.kind.shape if isinstance(key.kind, TensorKind) else ()
            first = table.from_count(key) if key in self._counted and held else table.initial[key]
            initial = constant_in(first)
            sparse = initial == 0
            if initial is None:
                initial = 0 if name in held else self._computed(first)
            like_weight = (
                param is not None and shape == param.shape and isinstance(key.kind, TensorKind)
            )
            yield Slot(
                name,
                None if like_weight else shape,
                dtype_of(key.kind, self._float64),
                initial,
                sparse,
            )

    def _computed(self, node: Node) -> Tensor:
        """A slot's first value, from the weights as they are now."""
        routine = Routine([node], _Leaves(), self._float64)
        keys = [node.args[0] for node in routine.inputs]
        read = functools.partial(running.held_value, self, self._recipe.params, self._program)
        params = [self._recipe.params[it.owner.number] for it in keys if it.owner.level == "param"]
        with self._whole_state(params), full_precision(self._device):
            return whole(routine(lambda place: read(keys[place]), self._device)[0])

    # Keeping up with the user

    def preinitialize(self) -> None:
        self._follow_groups()
        trainable = self._pipeline.trainable
        if self._laid_out is None:
            self._program = self._program_for(Call("step", trainable))
        self._laid_out = self._pipeline.table
        super().preinitialize()
        self._held_by = self._pipeline.table
        self._counted = set(self._pipeline.table.derived)
        self._slot_names.update(*self.state_store.slots.values())

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        is_captured = self._ours is not None and "_pipeline" in vars(self)
        if is_captured and overrides(self._original, "add_param_group"):
            theirs = self._pipeline.machine.first_groups[len(self.param_groups) - 1]
            param_group.update(self._options_of(len(self.param_groups) - 1, plain_options(theirs)))

    def zero_grad(self, set_to_none: bool = True) -> None:
        if overrides(self._original, "zero_grad") and not self._pipeline.only_clears:
            self._follow_groups()
            self._pipeline.require_only_clears(self._settings()[0])
        super().zero_grad(set_to_none)

    def _forget(self) -> None:
        self._laid_out = None
        self._latest: tuple[object, Program] | None = None
        self._places = {param: place for place, param in enumerate(self._recipe.params)}
        self._group_places: dict[int, int] = {}

    def _follow_groups(self, anew: bool = False) -> None:
        """Start again from the original's constructor, if more than options has changed."""
        old, groups = vars(self).get("_pipeline"), self.param_groups
        self._group_places = {id(group["params"]): place for place, group in enumerate(groups)}
        params = list(dict.fromkeys([*self._recipe.params, *self._params()]))
        if any(map(is_dtensor, params)) or len({param.device for param in self._params()}) > 1:
            reason = "has parameters that are sharded, or are on several devices."
            self._refuse(Refusal("host-tensor", reason, "Put them whole on one device."))
        if old is not None and self._held_by is old.table:
            self._fill_attribute_slots(old)
        places = {param: place for place, param in enumerate(params)}
        members = [[places[param] for param in group["params"]] for group in groups]
        recipe = replace(
            self._recipe,
            params=params,
            members=members,
            attributes=self._attributes(),
            strays=self._strays(places),
        )
        if old is not None and not anew:
            changed = old.machine.outside.change()
            if changed is None and old.is_for(recipe):
                return
            self._changes += changed is not None or old.is_for(
                replace(recipe, attributes=old.recipe.attributes)
            )
            if self._changes > _MOST_CHANGES and self._can_do_without_capture:
                reason = f"reads `{changed or min(recipe.attributes)}`, which keeps changing."
                self._refuse(Refusal("python-state", reason, "Make that an option of its groups."))
        recipe.added = {n: self._options_of(n, it) for n, it in enumerate(groups)} | recipe.added
        before = dict(vars(self))
        try:
            self._recipe, self._pipeline = recipe, Pipeline(recipe, self._habits)
            self._forget()
            self._group_places = before["_group_places"]
            self._program = self._program_for(Call("step", self._pipeline.trainable))
            if old is not None and self._first_present is not None:
                self._pipeline.require_continues(old)
        except BaseException:
            vars(self).update(before)
            raise
        for owner, name in self._pipeline.restarted(old) if old is not None else ():
            is_own = owner.level == "param"
            held = self.state[params[owner.number]] if is_own else self.state_store.shared
            held.pop(name, None)

    def _fill_attribute_slots(self, pipeline: Pipeline) -> None:
        """Move what the user has set into its slot, if the step changes it too."""
        backend = self.step_config.backend
        for name in set(self._set_by_the_user()) - self._recipe.attributes.keys():
            if slot := pipeline.slot_for(name, vars(self)[name]):
                value = torch.as_tensor(vars(self).pop(name), dtype=torch.float64)
                with backend.initializing():
                    backend.assign(self.state_store.shared[slot], value)

    def _follow_edited_counts(self) -> None:
        if self.step_config.backend.capabilities.retrace:  # no edit can reach a replayed step
            self._follow_counts(self._counts.touched(self))

    def _follow_counts(self, places: Sequence[int]) -> None:
        """Give a phase of their own to those of `places` whose count was set back."""
        if places and self._is_readable and self._habits.in_lockstep:
            to_host, states = self.step_config.backend.to_host, self.state
            steps = {
                n: states.get(param, {}).get(STEP.name, 0) for param, n in self._places.items()
            }
            steps = {n: int(to_host(torch.as_tensor(step))) for n, step in steps.items()}
            self._counts_differ = len(set(steps.values()) - {0}) > 1
            self._first_present = frozenset(n for n, step in steps.items() if step) or None
        if self._is_readable and (rewound := counts.rewound(self, self._pipeline, places)):
            self._habits.irregular.update(rewound)
            self._follow_groups(anew=True)
            for place in rewound:
                owner = Owner("param", place)
                name = self._pipeline.table.names[owner][phase_key(owner)]
                self.state[self._recipe.params[place]][name] = 1
            self.preinitialize()

    def _strays(self, places: Mapping[Tensor, int]) -> tuple[tuple[int, Any, bool], ...]:
        """What others, such as a wrapper, keep in the parameters' state."""
        known = {(place, key): always for place, key, always in self._recipe.strays}
        layouts = self._pipeline.machine.layouts if "_pipeline" in vars(self) else {}

        def is_always_there(place: int) -> bool:  # else a first step has found the state empty
            return self._first_present is None or len(layouts.get(Owner("param", place), ())) == 1

        return tuple(
            (places[param], key, known.get((places[param], key), is_always_there(places[param])))
            for param, slots in self.state_store.slots.items()
            if len(state := self.state.get(param, {})) > len(slots)
            for key in state
            if key not in self._slot_names
        )

    def _set_by_the_user(self) -> list[str]:
        return sorted(vars(self).keys() - (self._ours or vars(self).keys()) - SET_BY_TORCH - _OWN)

    def _attributes(self) -> dict[str, Any]:
        """Those of the original's that the user has set on the port."""
        theirs = self._pipeline.attributes if "_pipeline" in vars(self) else self._recipe.attributes
        read, first = self._habits.names, self._first_defaults
        found = {
            name: vars(self)[name]
            for name in self._set_by_the_user()
            if name in theirs or hasattr(self._original, name) or read & {name, EVERY_NAME}
        }
        defaults = {k: v for k, v in self.defaults.items() if v is not first.get(k, self)}
        changed = {k: v for k, v in defaults.items() if sketch(v) != sketch(first.get(k, self))}
        return found | ({"defaults": changed} if changed and "defaults" in read else {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_pipeline" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if isinstance(member := getattr(self._original, name, None), property):
            return member.__get__(self)
        return self._pipeline.attribute(name, self.state_store.shared)

    def _options_of(self, place: int, group: ParamGroup) -> ParamGroup:
        owned = self._habits.owned
        return {k: v for k, v in group.items() if k != "params" and (place, k) not in owned}

    def _settings(self) -> tuple[Settings, Hashable]:
        table, scheduled = self.state_store.table, list[Key]()
        for place, group in enumerate(self.param_groups if table else ()):
            keys = self._followed(place, group)
            scheduled += (key for n, key in enumerate(keys) if n in table.columns_of(place))
        return self._pipeline.settings(self.param_groups, scheduled)

    def _followed(self, place: int, group: ParamGroup) -> list[Key]:
        """Those of a group's numbers, in the order that `hyperparameters` gives them."""
        keys: dict[Key, Any] = {}
        followed_options(place, self._options_of(place, group), keys.__setitem__)
        return list(keys)

    def _program_for(self, call: Call) -> Program:
        """The program for the options as they are. `_uploads` is then its numbers."""
        settings, shaping = self._settings()
        fixed = {key: it for key, it in settings.values.items() if key not in settings.on_device}
        situation = call, shaping, fixed, settings.on_device, settings.frozen, self._float64
        if self._latest is None or self._latest[0] != situation:
            with full_precision(self._device):  # it is compared with the original
                program = self._pipeline.program(call, settings, shaping, self._float64)
            self._require_supported(program)
            values = apart(lambda: evaluate(program.uploads, settings.values))
            self._uploads = dict(zip(program.uploads, values, strict=True))
            self._latest = situation, program
        return self._latest[1]

    def _require_supported(self, program: Program) -> None:
        can = self.step_config.backend.capabilities
        if can.eager:
            return
        troubles = list(program.troubles())
        fatal = [
            it
            for row, it in troubles
            if row.xla in ("error", "wrong") or (CEREBRAS in it.vendors and not can.retrace)
        ]
        if fatal:
            raise PortabilityError(distinct(fatal))
        for finding in distinct(it for _, it in troubles if XLA in it.vendors):
            warn(str(finding))

    @property
    def _float64(self) -> bool:
        wide = any(param.dtype == torch.float64 for param in self._recipe.params)
        can = self.step_config.backend.capabilities
        return wide or (can.float64 and devices.computes_in_float64(self._device))

    @property
    def _is_readable(self) -> bool:
        return self.step_config.backend.capabilities.numbers and self._device.type != "meta"

    @property
    def _device(self) -> torch.device:
        first = self._first_param()
        return self.step_config.backend.device if first is None else first.device

    # A step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. Returns what `closure` returns."""
        if closure is not None and (refusal := self._program.capture.against_closures):
            self._refuse(refusal)
        return super().step(closure)

    @hidden_from_dynamo
    def _take_step(self) -> None:
        self._follow_edited_counts()
        try:
            super()._take_step()
        except Exception as error:
            if isinstance(error, PortabilityError) or error in self._pipeline.machine.errors:
                changes.end(self)  # the update was refused or skipped, so it may be saved
            raise
        self._counts = counts.Counts(self, self._recipe.params)
        for place in self._program.capture.dropped:
            self._recipe.params[place].grad = None
        backend = self.step_config.backend
        is_stale = self._is_readable and not reads_freely(backend) and backend.trace_id() is None
        if is_stale and any(name in self._first_defaults for _, name in self._habits.owned):
            backend.on_host(
                self._owned.show, self, self._pipeline, True
            )  # users read and set these

    def _inputs(self) -> list[SetInputs]:
        self._follow_groups()
        params, first = self._recipe.params, self._first_present
        present = frozenset(n for n in self._pipeline.trainable if params[n].grad is not None)
        self._begin(Call("step", present))
        if present and first is not None:
            is_late = self._program.capture.in_step_only and not present <= first
            if is_late or (self._habits.in_lockstep and (present != first or self._counts_differ)):
                self._refuse(Refusal("python-state", *_LATE_GRADIENT))
        self._first_present = first or present or None
        return super()._inputs()

    def _decide(self, work: list[SetInputs]) -> StepDecision:
        decision, backend = super()._decide(work), self.step_config.backend
        if self._program.check is None:
            return decision
        stepped = (it for it in work if any(grad is not None for grad in it.grads))
        with self._whole_state(self.state_store.slots):
            passes = self._check([ParamSetStep(it, decision, backend) for it in stepped], decision)
        return decision if passes is None else decision._replace(proceed=passes)

    def _check(self, sets: Sequence[ParamSetStep], decision: StepDecision) -> Tensor | None:
        """Raise what the original would. If that must wait, give whether to update meanwhile."""
        backend, program, check = self.step_config.backend, self._program, self._program.check
        assert check is not None
        read = running.reader(self, list(self._places), program, self._live_numbers(), sets)
        failed = check(read, self.state_store.counter.device)
        if decision.proceed is not None:  # a step that is skipped never reaches the original
            failed = failed * decision.proceed.to(failed.dtype)
        if shows_values(backend):
            check.report(failed, self._original)
            return None
        if self._is_readable or not backend.capabilities.eager:
            backend.on_host(check.report, failed, self._original)
        return (failed == 0) if decision.proceed is None else (failed == 0) & decision.proceed

    def _explain_idleness(self) -> None:
        super()._explain_idleness()
        if self._program.parts or self._program.shared_writes:  # such as a count in a group
            with self._whole_state(self._places):
                self.apply_step(())

    def _begin(self, call: Call) -> None:
        if self.state_store.table is not None:
            self._host_options(rates_on_device=False)  # which brings the table up to date
        names, program = self._habits.names, self._program_for(call)
        while self._laid_out is not self._pipeline.table or names != self._habits.names:
            names = self._habits.names  # among which may be one that the user has set
            self.preinitialize()
            program = self._program_for(call)
        if program is not self._program:
            self._program, self._plan = program, None
        self._pipeline.machine.in_use = True
        self._take_owned_options()

    def apply_step(self, sets: Sequence[ParamSetStep]) -> None:
        running.run(self, self._places, self._program, self._live_numbers(), sets)

    def _live_numbers(self) -> dict[Any, Any]:
        on_device = {
            key: value
            for (place, group), host in zip(
                enumerate(self.param_groups), self._host_options(), strict=True
            )
            for key, value in zip(self._followed(place, group), host.values, strict=False)
            if isinstance(value, Tensor) or key.path == RATE
        }
        return on_device | self._uploads

    def _call(self, call: Call) -> Any:
        """Another of the original's methods."""
        backend = self.step_config.backend
        self._follow_groups()
        self._begin(call)
        if self._program.check is not None:
            with self._whole_state(self._places):
                self._check((), StepDecision())
        modes = lasting_tensors(self._first_param()), full_precision(self._device)
        with (
            modes[0],
            modes[1],
            backend.initializing(),
            backend.graph(),
            self._whole_state(self._places),
        ):
            self.apply_step(())
        self._owned.show(self, self._pipeline, reads_freely(backend))

    def _after_step(self) -> None:
        super()._after_step()
        backend = self.step_config.backend
        if not backend.capabilities.retrace:  # a replayed step runs nothing else
            self._take_owned_options()
        self._owned.show(self, self._pipeline, reads_freely(backend))

    def _take_owned_options(self) -> None:
        try:
            self._owned.take(self, self._pipeline, self._program)
        except Refusal as refusal:  # the user's value may rest on a stale one, so none may use it
            raise PortabilityError(as_error(refusal, self._original).findings) from None

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        self._follow_groups()
        self._take_owned_options()
        self._owned.show(self, self._pipeline, self._is_readable)
        return super().state_dict()

    def check_state_dict(self, state_dict: dict[str, Any], labels: Sequence[str] = ()) -> None:
        super().check_state_dict(self._in_our_form(state_dict), labels)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(self._in_our_form(state_dict))
        self._slot_names.update(*(it for key, it in self.state.items() if key in self._places))
        states = self.state.items() if shows_values(self.step_config.backend) else ()
        started = frozenset(self._places[p] for p, it in states if p in self._places and it["step"])
        self._first_present = started or None
        self._follow_counts(range(len(self._recipe.params)))
        self._counts = counts.Counts(self, self._recipe.params)
        self._owned.show(self, self._pipeline, readable=False)

    def _in_our_form(self, saved: dict[str, Any]) -> dict[str, Any]:
        def first_value(key: Key) -> Any:
            node = self._pipeline.table.initial[key]
            return self._computed(node) if constant_in(node) is None else constant_in(node)

        return state_dicts.in_our_form(saved, self._pipeline, first_value)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_edited_counts()
        return {name: it for name, it in super().__getstate__().items() if name not in REMADE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._recipe = state["_recipe"]
        self._forget()
        super().__setstate__(state)
        if "_pipeline" in vars(self):
            self._counts = counts.Counts(self, self._recipe.params)
            self._owned.show(self, self._pipeline, readable=False)


class _Leaves:
    def __contains__(self, node: Any) -> bool:
        return bool(node.op == "input")
