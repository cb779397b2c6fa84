"""Keeps a capture current with all that the user changes: groups, options, attributes, counts."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from samestep.engine.optimizer import Optimizer
from samestep.engine.precision import full_precision
from samestep.engine.rules.schedules import ParamGroup
from samestep.porting import counts
from samestep.porting.capture.calls import GroupOptions, MethodCall
from samestep.porting.capture.instances import ConstructorArgs, followed_options
from samestep.porting.capture.layouts import phase_key
from samestep.porting.capture.machine import Traits
from samestep.porting.capture.slots import SlotTable
from samestep.porting.groups import OwnedOptions, first_groups
from samestep.porting.ir.graph import Key, Node, Owner, evaluate
from samestep.porting.lowering.pipeline import Pipeline, run_in_clean_thread
from samestep.porting.lowering.program import Program
from samestep.porting.tracing.guards import EVERY_NAME
from samestep.porting.tracing.objects import sketch
from samestep.porting.tracing.refusal import Refusal, as_error
from samestep.quirks.findings import CEREBRAS, XLA, PortabilityError, distinct
from samestep.state.slots import STEP, is_dtensor
from samestep.utils import devices
from samestep.utils.callers import warn

_MOST_CHANGES = 3  # of what the original reads. Each costs a capture.
#: Attributes that torch's loss scalers and schedulers set, and that the engine handles.
SET_BY_TORCH = {"found_inf", "grad_scale", "step", "_opt_called"}
#: Attributes that are left out of a pickle or a copy, which makes its own.
REMADE = {"_counts", "_pipeline", "_program", "_latest", "_laid_out", "_held_by", "_uploads"}
REMADE |= {"_is_trying", "_places", "_group_places"}
_OWN = {"_ours", "_changes", "_counts_differ", "_has_stepped", "_uncaptured", "_rate", *REMADE}


class Following(Optimizer):
    """Holds a `Pipeline` that is up to date, and gives the program for a call."""

    _original: ClassVar[Any]
    _pipeline: Pipeline
    _program: Program
    _places: dict[Tensor, int]  # each parameter's index
    _laid_out: object  # the table of slots that the state has been made for
    _held_by: SlotTable | None = None  # the same, even while a new one is in the making
    _uploads: dict[Node, float]

    _ours: set[str] | None = None  # the attributes that are not the user's, once it is built
    _changes = 0
    _counts_differ = False

    def _capture(self, ctor: ConstructorArgs) -> tuple[list[ParamGroup], ParamGroup]:
        """Run the constructor, and give the groups and the defaults that it makes."""
        self._recipe, self._habits = ctor, Traits()  # pickles hold these two names
        self._counted: set[Key] = set()  # what has followed from the engine's count so far
        self._owned = OwnedOptions()
        self._first_present: frozenset[int] | None = None
        self._slot_names: set[str] = set()  # all that the port has ever had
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

    def _forget(self) -> None:
        self._laid_out = None
        self._latest: tuple[object, Program] | None = None
        self._places = {param: index for index, param in enumerate(self._recipe.params)}
        self._group_places: dict[int, int] = {}

    def _follow_groups(self, anew: bool = False) -> None:
        """Start again from the original's constructor, if more than options has changed."""
        old, groups = vars(self).get("_pipeline"), self.param_groups
        self._group_places = {id(group["params"]): index for index, group in enumerate(groups)}
        params = list(dict.fromkeys([*self._recipe.params, *self._params()]))
        if any(map(is_dtensor, params)) or len({param.device for param in self._params()}) > 1:
            reason = "has parameters that are sharded, or are on several devices."
            self._refuse(Refusal("host-tensor", reason, "Keep the parameters whole on one device."))
        if old is not None and self._held_by is old.table:
            self._fill_attribute_slots(old)
        indices = {param: index for index, param in enumerate(params)}
        members = [[indices[param] for param in group["params"]] for group in groups]
        ctor = replace(self._recipe, params=params, members=members)
        ctor.attributes, ctor.strays = self._attributes(), self._strays(indices)
        if old is not None and not anew:
            changed = old.machine.outside.change()
            if changed is None and old.is_for(ctor):
                return
            but_for_attributes = replace(ctor, attributes=old.ctor.attributes)
            self._changes += changed is not None or old.is_for(but_for_attributes)
            if self._changes > _MOST_CHANGES and self._can_do_without_capture:
                reason = f"reads `{changed or min(ctor.attributes)}`, which keeps changing."
                self._refuse(Refusal("python-state", reason, "Make that an option of its groups."))
        added = {n: self._habits.unowned(n, group) for n, group in enumerate(groups)}
        ctor.added = added | ctor.added
        before = dict(vars(self))
        try:
            self._recipe, self._pipeline = ctor, Pipeline(ctor, self._habits)
            self._forget()
            self._group_places = before["_group_places"]
            self._program = self._program_for(MethodCall("step", self._pipeline.trainable))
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

    def _follow_counts(self, indices: Sequence[int]) -> None:
        """Give a phase slot to each parameter among `indices` whose count was set back."""
        if indices and self._is_readable and self._habits.in_lockstep:
            to_host, states = self.step_config.backend.to_host, self.state
            held = {n: states.get(p, {}).get(STEP.name, 0) for p, n in self._places.items()}
            steps = {n: int(to_host(torch.as_tensor(step))) for n, step in held.items()}
            self._counts_differ = len(set(steps.values()) - {0}) > 1
            self._first_present = frozenset(n for n, step in steps.items() if step) or None
        if self._is_readable and (rewound := counts.rewound(self, self._pipeline, indices)):
            self._habits.irregular.update(rewound)
            self._follow_groups(anew=True)
            for index in rewound:
                owner = Owner("param", index)
                name = self._pipeline.table.names[owner][phase_key(owner)]
                self.state[self._recipe.params[index]][name] = 1
            self.preinitialize()

    def _strays(self, indices: Mapping[Tensor, int]) -> tuple[tuple[int, Any, bool], ...]:
        """What others, such as a wrapper, keep in the parameters' state."""
        known = {(index, key): always for index, key, always in self._recipe.strays}
        layouts = self._pipeline.machine.layouts if "_pipeline" in vars(self) else {}

        def is_always_there(index: int) -> bool:  # else a first step has found the state empty
            return self._first_present is None or len(layouts.get(Owner("param", index), ())) == 1

        return tuple(
            (indices[param], key, known.get((indices[param], key), is_always_there(indices[param])))
            for param, slots in self.state_store.slots.items()
            if len(state := self.state.get(param, {})) > len(slots)
            for key in state
            if key not in self._slot_names
        )

    def _set_by_the_user(self) -> list[str]:
        return sorted(vars(self).keys() - (self._ours or vars(self).keys()) - SET_BY_TORCH - _OWN)

    def _attributes(self) -> dict[str, Any]:
        """The original's attributes that the user has set on the port."""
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
        pipeline = vars(self).get("_pipeline")
        if pipeline is None or (name.startswith("_") and not pipeline.has_attribute(name)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return pipeline.attribute(name, self.state_store.shared)

    def _settings(self) -> tuple[GroupOptions, Hashable]:
        table, scheduled = self.state_store.table, list[Key]()
        for index, group in enumerate(self.param_groups if table else ()):
            keys = self._followed(index, group)
            scheduled += (key for n, key in enumerate(keys) if n in table.columns_of(index))
        return self._pipeline.settings(self.param_groups, scheduled)

    def _followed(self, index: int, group: ParamGroup) -> list[Key]:
        """The keys of a group's numbers, in the order that `hyperparameters` gives them."""
        keys: dict[Key, Any] = {}
        followed_options(index, self._habits.unowned(index, group), keys.__setitem__)
        return list(keys)

    def _program_for(self, call: MethodCall) -> Program:
        """The program for the options as they are. `_uploads` is then its numbers."""
        settings, structure = self._settings()
        fixed = {k: v for k, v in settings.values.items() if k not in settings.on_device}
        situation = call, structure, fixed, settings.on_device, settings.frozen, self._float64
        if self._latest is None or self._latest[0] != situation:
            with full_precision(self._device):  # verification compares with the original
                program = self._pipeline.program(call, settings, structure, self._float64)
            self._require_supported(program)
            values = run_in_clean_thread(lambda: evaluate(program.uploads, settings.values))
            self._uploads = dict(zip(program.uploads, values, strict=True))
            self._latest = situation, program
        return self._latest[1]

    def _require_supported(self, program: Program) -> None:
        can = self.step_config.backend.capabilities
        if can.eager:
            return
        troubles = list(program.troubles())
        fatal = [
            finding
            for trouble, finding in troubles
            if trouble.verdicts.get(XLA) in ("failing", "wrong")
            or (CEREBRAS in finding.vendors and not can.retrace)
        ]
        if fatal:
            raise PortabilityError(distinct(fatal))
        for finding in distinct(finding for _, finding in troubles if XLA in finding.vendors):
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
