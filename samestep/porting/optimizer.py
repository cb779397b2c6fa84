"""`samestep.port`, and the base of the classes that it makes."""

from __future__ import annotations

import functools
import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, get_type_hints

import torch
from torch import Tensor

from samestep._warnings import warn
from samestep.backends import devices
from samestep.backends.findings import CEREBRAS, XLA, PortabilityError, distinct
from samestep.engine.config import Common, reads_freely, shows_values
from samestep.engine.hyperparameters import HostOptions
from samestep.engine.lifecycle import ManagedOptimizer
from samestep.engine.modes import full_precision, lasting_tensors
from samestep.engine.optimizer import Optimizer
from samestep.engine.param_sets import ParamSetStep, SetInputs
from samestep.engine.rules import Rule
from samestep.engine.schedules import ParamGroup
from samestep.engine.sharding.tensors import whole
from samestep.engine.torch_internals import hidden_from_dynamo
from samestep.porting import counts, mentions, running, state_dicts
from samestep.porting.graph import Key, Node, Owner, TensorKind, evaluate
from samestep.porting.groups import OwnedOptions, first_groups, plain_options
from samestep.porting.instances import Recipe, followed_options
from samestep.porting.layouts import phase_key
from samestep.porting.machine import Call, Habits, Settings
from samestep.porting.pipeline import MODES, Pipeline, apart
from samestep.porting.program import Program
from samestep.porting.refusal import Refusal, reported
from samestep.porting.routines import Routine, dtype_of
from samestep.porting.slots import constant_in
from samestep.state.slots import Slot, is_dtensor

_LATE_GRADIENT = (
    "A parameter's first gradient comes late, and its first step would affect the others'.",
    "Give every parameter a gradient in the first step, if only zeros.",
)


@functools.cache
def port(cls: type[torch.optim.Optimizer]) -> type[Optimizer]:
    """Make one of our optimizers from an unmodified `torch.optim.Optimizer` class.

        optimizer = samestep.port(timm.optim.Adan)(model.named_parameters(), backend=backend)

    The new class takes the original's arguments and the common keywords, keeps its state names
    and its extra methods, and takes its step. Its constructor raises a `PortabilityError` for
    what cannot be ported to the backend.
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise TypeError(f"port takes a subclass of torch.optim.Optimizer, not {cls!r}.")
    if issubclass(cls, ManagedOptimizer):
        return cls  # type: ignore[return-value]
    members: dict[str, Any] = {
        name: _ported_method(name, inspect.getattr_static(cls, name))
        for name in dir(cls)
        if not name.startswith("_") and not hasattr(Ported, name)
        if inspect.isfunction(getattr(cls, name))
    }
    # The class that has `rule_for` is the one whose name goes into checkpoints.
    members |= {"_original": cls, "rule_for": Ported.rule_for, "__doc__": cls.__doc__}
    return type(cls.__name__, (Ported,), members | {"__module__": __name__})


def _ported_method(name: str, method: Any) -> Any:
    if isinstance(method, staticmethod):
        return method

    @functools.wraps(method)
    def ported(self: Ported, *args: Any, **kwargs: Any) -> None:
        self._call(Call(name, frozenset(), args, tuple(kwargs.items())))

    return ported


def _blank(original: Any) -> Any:
    return object.__new__(port(original))


class Ported(Optimizer):
    """Runs a `Pipeline`'s programs in the engine, and keeps them current."""

    _original: ClassVar[Any]
    _pipeline: Pipeline
    _program: Program
    _places: dict[Tensor, int]
    _laid_out: object  # the table of slots that the state has been made for
    _uploads: dict[Node, float]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kind = self._original
        theirs = inspect.signature(kind).parameters.keys() - {"fused"}
        common = {
            name: kwargs.pop(name)
            for name in get_type_hints(Common).keys() - theirs
            if name in kwargs
        }
        if kwargs.get("capturable"):  # the original would insist on CUDA, and a port needs no flag
            kwargs["capturable"] = False
        with reported(kind):
            self._recipe, self._habits = Recipe.of(kind, args, kwargs), Habits()
        self._pipeline = Pipeline(self._recipe, self._habits)
        self._mode: str | None = None
        self._counted: set[Key] = set()  # what has followed from the engine's count so far
        self._owned = OwnedOptions()
        self._first_present: frozenset[int] | None = None
        self._ours: set[str] | None = None
        self._slot_names: set[str] = set()  # all that it has ever had
        self._forget()
        groups, defaults = first_groups(self._pipeline.machine)
        self._first_defaults = dict(defaults)
        super().__init__(groups, defaults, **common)
        self._counts = counts.Counts(self, self._recipe.params)
        self._ours = {*vars(self), "step"}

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
        # As a number, all else lets the engine notice a change that a replayed step would miss.
        shaping = zlib.crc32(
            repr((rest, self._attributes(), self._pipeline.machine.outside.change())).encode()
        )
        return {"numbers": (*numbers, float(shaping))}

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
        self._counted = set(self._pipeline.table.derived)
        self._slot_names.update(*self.state_store.slots.values())

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        if self._ours is not None and mentions.overrides(self._original, "add_param_group"):
            theirs = self._pipeline.machine.first_groups[len(self.param_groups) - 1]
            param_group.update(self._options_of(len(self.param_groups) - 1, plain_options(theirs)))

    def zero_grad(self, set_to_none: bool = True) -> None:
        if mentions.zero_grad_does_more(self._original):
            with reported(self._original):
                reason = "Its `zero_grad` does more than clear gradients."
                raise Refusal("python-state", reason, "Move that into `step`, or another method.")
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
            raise ValueError("A port needs whole parameters, all on one device.")
        places = {param: place for place, param in enumerate(params)}
        members = [[places[param] for param in group["params"]] for group in groups]
        attributes = self._attributes()
        with reported(self._original):
            marks = mentions.marks_on(self._original, params)
        if old is not None and not anew and old.is_for(params, members, attributes, marks):
            return
        added = {n: self._options_of(n, it) for n, it in enumerate(groups)} | self._recipe.added
        recipe = replace(
            self._recipe,
            params=params,
            members=members,
            added=added,
            attributes=attributes,
            marks=marks,
        )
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

    def _follow_edited_counts(self) -> None:
        if self.step_config.backend.capabilities.retrace:  # no edit can reach a replayed step
            self._follow_counts(self._counts.touched(self))

    def _follow_counts(self, places: Sequence[int]) -> None:
        """Give a phase of their own to those of `places` whose count was set back."""
        if self._is_readable and (rewound := counts.rewound(self, self._pipeline, places)):
            self._habits.irregular.update(rewound)
            self._follow_groups(anew=True)
            for place in rewound:
                owner = Owner("param", place)
                name = self._pipeline.table.names[owner][phase_key(owner)]
                self.state[self._recipe.params[place]][name] = 1
            self.preinitialize()

    def _refuse_outside_state(self) -> None:
        names = mentions.names_in(self._original)
        for param, slots in self.state_store.slots.items():
            state = self.state.get(param, {})
            if len(state) > len(slots) and (strays := (state.keys() - self._slot_names) & names):
                with reported(self._original):
                    reason = f"It may read `state[{min(strays)!r}]`, which was set from outside."
                    raise Refusal("late-state", reason, "Have it make that entry itself.")

    def _attributes(self) -> dict[str, Any]:
        """Those of the original's that the user has set on the port."""
        names = vars(self).keys() - (self._ours or vars(self).keys())
        theirs = self._pipeline.attributes if "_pipeline" in vars(self) else self._recipe.attributes
        read, first = mentions.names_in(self._original), self._first_defaults
        found = {name: vars(self)[name] for name in sorted(names) if name in theirs or name in read}
        defaults = {k: v for k, v in self.defaults.items() if k in first and v is not first[k]}
        changed = {k: v for k, v in defaults.items() if isinstance(v, Tensor) or v != first[k]}
        return found | ({"defaults": changed} if changed and "defaults" in read else {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_pipeline" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._pipeline.attribute(name, self.state_store.shared)

    def _options_of(self, place: int, group: ParamGroup) -> ParamGroup:
        owned = self._habits.owned
        return {k: v for k, v in group.items() if k != "params" and (place, k) not in owned}

    def _numbers(self, options: Sequence[HostOptions]) -> dict[Key, Any]:
        """What the engine has made of the numbers that `hyperparameters` gave it."""
        numbers: dict[Key, Any] = {}
        for place, (group, host) in enumerate(zip(self.param_groups, options, strict=True)):
            keys: dict[Key, Any] = {}
            followed_options(place, self._options_of(place, group), keys.__setitem__)
            numbers |= zip(keys, host.values, strict=False)
        return numbers

    def _settings(self) -> tuple[Settings, str]:
        """The options as a pipeline takes them, and all among them that is no number."""
        first, groups = self._pipeline.machine.first_groups, enumerate(self.param_groups)
        options = [self._options_of(place, first[place] | group) for place, group in groups]
        values: dict[Key, Any] = {}
        shaping = [followed_options(*it, values.__setitem__) for it in enumerate(options)]
        live = self._numbers(self._host_options(rates_on_device=False))
        on_device = frozenset(key for key, it in live.items() if _is_on_device(key, it))
        frozen = frozenset(n for param, n in self._places.items() if not param.requires_grad)
        values = {key: _on_host(it) for key, it in values.items()}
        return Settings(options, values, on_device, frozen), repr(shaping)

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
            with reported(self._original):
                raise refusal
        return super().step(closure)

    @hidden_from_dynamo
    def _take_step(self) -> None:
        self._follow_edited_counts()
        super()._take_step()
        self._counts = counts.Counts(self, self._recipe.params)

    @property
    def _looks_for_itself(self) -> bool:
        return self._overrides_step_of(Ported)

    def _inputs(self) -> list[SetInputs]:
        self._follow_groups()
        self._refuse_outside_state()
        params = self._recipe.params
        present = frozenset(n for n in self._pipeline.trainable if params[n].grad is not None)
        if present:
            self._begin(Call("step", present))
            if error := self._pipeline.forbidden.get(self._mode):
                raise error
            if self._first_present is None:
                self._first_present = present
            if self._program.capture.in_step_only and not present <= self._first_present:
                with reported(self._original):
                    raise Refusal("python-state", *_LATE_GRADIENT)
        return super()._inputs()

    def _begin(self, call: Call) -> None:
        program = self._program_for(call)
        while self._laid_out is not self._pipeline.table:
            self.preinitialize()
            program = self._program_for(call)
        if program is not self._program:
            self._program, self._plan = program, None
        self._pipeline.machine.in_use = True
        self._take_owned_options()

    def apply_step(self, sets: Sequence[ParamSetStep]) -> None:
        live = self._numbers(self._host_options()).items()
        numbers: dict[Any, Any] = {key: it for key, it in live if _is_on_device(key, it)}
        running.run(self, self._places, self._program, numbers | self._uploads, sets)

    def _call(self, call: Call) -> None:
        """Another of the original's methods."""
        backend = self.step_config.backend
        self._follow_groups()
        self._begin(call)
        modes = lasting_tensors(self._first_param()), full_precision(self._device)
        with (
            modes[0],
            modes[1],
            backend.initializing(),
            backend.graph(),
            self._whole_state(self._places),
        ):
            self.apply_step(())
        self._mode = call.method if call.method in MODES else self._mode
        self._owned.show(self, self._pipeline, reads_freely(backend))

    def _after_step(self) -> None:
        super()._after_step()
        backend = self.step_config.backend
        if not backend.capabilities.retrace:  # a replayed step runs nothing else
            self._take_owned_options()
        self._owned.show(self, self._pipeline, reads_freely(backend))

    def _take_owned_options(self) -> None:
        with reported(self._original):
            self._owned.take(self, self._pipeline, self._program)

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
        self._mode = "unknown"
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

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not port(self._original):  # a subclass, which has a name of its own
            return super().__reduce_ex__(protocol)
        return _blank, (self._original,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        self._follow_edited_counts()
        remade = (
            "_counts",
            "_pipeline",
            "_program",
            "_latest",
            "_laid_out",
            "_places",
            "_group_places",
            "_uploads",
        )
        return {name: it for name, it in super().__getstate__().items() if name not in remade}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._recipe = state["_recipe"]
        self._forget()
        super().__setstate__(state)
        self._counts = counts.Counts(self, self._recipe.params)
        self._owned.show(self, self._pipeline, readable=False)


class _Leaves:
    def __contains__(self, node: Any) -> bool:
        return bool(node.op == "input")


def _is_on_device(key: Key, value: object) -> bool:
    """Schedulers change the rate in every step, which must not cost the host any work."""
    return isinstance(value, Tensor) or key.path == ("option", "lr")


def _on_host(value: Any) -> float:
    """An option's value, or a likely one where reading it would stall the device."""
    if not isinstance(value, Tensor):
        return float(value)
    return apart(lambda: float(value)) if value.is_cpu else 0.01
