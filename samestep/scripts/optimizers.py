"""Finds the script's optimizers, and has their ports step for them where steps are graphs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from samestep.engine.lifecycle import ManagedOptimizer
from samestep.engine.validation import is_on
from samestep.porting.optimizer import original_state_dict, port
from samestep.quirks.findings import CEREBRAS, Finding
from samestep.scripts import placement
from samestep.scripts.placement import Original
from samestep.scripts.signals import raise_if_due
from samestep.scripts.state import ScriptRun, params_of, script_site
from samestep.utils.torch_internals import hidden_from_dynamo

_IMPLEMENTATION_SWITCHES = ("fused", "foreach", "capturable")
_MOVE = 'Move the model and its batches with `.to("cuda")`, which here means that device.'
_schedulers = WeakIdKeyDictionary()
_holders: list[nn.Module] = []  # a backend holds its models weakly


def watch_steps(run: ScriptRun) -> None:
    """Register hooks around every optimizer's step."""
    for register, hook in (
        (register_optimizer_step_pre_hook, _before_step),
        (register_optimizer_step_post_hook, _after_step),
    ):
        register(functools.partial(hook, run))


@hidden_from_dynamo
def _before_step(run: ScriptRun, optimizer: Any, *call: object) -> None:
    if run.inside:
        return
    run.stop_if_refused()
    require_on_device(run, optimizer)
    if run.shares is not None:
        prepare_loose_parameters(run)
    if not (run.capabilities.retrace or run.open_loops):
        without_loader(run)
    for listener in run.before_update:
        listener(optimizer)


@hidden_from_dynamo
def _after_step(run: ScriptRun, optimizer: Any, *call: object) -> None:
    if run.inside:
        return
    run.updates += 1
    if run.shares is not None:
        run.shares.after_update(optimizer)
        raise_if_due(run)
    if run.capabilities.retrace:
        with run.backend.graph():  # ends the graph of an optimizer that was not ported
            pass
    for listener in run.after_update:
        listener(optimizer)


def without_loader(run: ScriptRun) -> None:
    """Report work for a wafer outside any loop over a loader. `strict` then goes on."""
    reason = "This runs outside any loop over a `DataLoader`, and only a loader can feed a wafer."
    fix = "Put the data in a `DataLoader`, and this line in a `for` loop over it."
    if run.is_vendors_cpu:
        return
    if run.backend.evidence != "emulated":
        run.refuse("loop", reason, fix)
    if (finding := Finding("loop", *script_site(), reason, fix, (CEREBRAS,))) not in run.findings:
        run.findings.append(finding)


def require_on_device(run: ScriptRun, optimizer: Optimizer) -> None:
    """Refuse to train anywhere but on the backend."""
    device = run.backend.device
    params = [param for param in params_of(optimizer) if param.requires_grad]
    elsewhere = next((param.device for param in params if not is_on(param, device)), None)
    if run.on_cuda and run.shares is None and elsewhere and elsewhere.type == "cuda":
        return  # the script has chosen among the GPUs
    if elsewhere or not (run.asked_for_device or run.capabilities.eager):
        run.refuse(
            "device",
            f"{type(optimizer).__name__} would train parameters on {elsewhere or 'the host'}, and "
            f"not on the {run.job.backend} backend's device.",
            _MOVE,
        )


def backward(run: ScriptRun, original: Original, /, *args: Any, **kwargs: Any) -> None:
    """A script may update its weights by hand, where no optimizer shows their device."""
    if not (run.asked_for_device or run.inside):
        reason = f"This would train on the host, and not on the {run.job.backend} backend's device."
        run.refuse("device", reason, _MOVE)
    original(*args, **kwargs)


def prepare_loose_parameters(run: ScriptRun) -> None:
    """Prepare the optimizers' parameters that belong to no model which the script has moved."""
    optimizers = [optimizer for _, optimizer in run.live_optimizers()]
    layout = [(id(optimizer), len(params_of(optimizer))) for optimizer in optimizers]
    if layout == run.prepared_layout:
        return
    run.prepared_layout = layout
    known = {id(param) for _, model in run.live_models() for param in model.parameters()}
    params = (param for optimizer in optimizers for param in params_of(optimizer))
    loose = {id(p): p for p in params if id(p) not in known and is_on(p, run.backend.device)}
    if loose:
        _holders.append(holder := nn.Module())
        for number, param in enumerate(loose.values()):
            if type(param) is Tensor:
                param.__class__ = nn.Parameter
            setattr(holder, f"parameter_{number}", param)
        placement.prepare(run, holder)


def note_optimizer(
    run: ScriptRun, original: Original, optimizer: Optimizer, /, *args: Any, **kwargs: Any
) -> None:
    original(optimizer, *args, **kwargs)
    if not (run.inside or run.is_forked):
        run.optimizers.append(weakref.ref(optimizer))


# Ports


def port_new_optimizers(run: ScriptRun) -> None:
    """Make each optimizer that the script builds a `PortedOnUse` of its class."""

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        # A wrapper steps as itself, around the port of the optimizer that it is given.
        is_wrapper = any(isinstance(value, Optimizer) for value in given)
        is_ours = issubclass(cls, ManagedOptimizer | PortedOnUse) or cls is Optimizer
        if run.inside or is_ours or is_wrapper or not given:
            return object.__new__(cls)
        return object.__new__(_ported_on_use(run, cls))

    Optimizer.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]


def note_scheduler(
    run: ScriptRun, original: Original, scheduler: Any, name: str, value: Any
) -> None:
    original(scheduler, name, value)
    if name == "optimizer" and isinstance(value, PortedOnUse):
        _schedulers[scheduler] = True


@contextlib.contextmanager
def scheduling_ports() -> Iterator[None]:
    """In a wafer's loop a scheduler has the port itself, by which the backend follows it."""
    with contextlib.ExitStack() as undo:
        for scheduler in list(_schedulers):
            if (ported := vars(view := scheduler.optimizer).get("_port")) is None:
                continue
            vars(scheduler)["optimizer"] = ported
            undo.callback(vars(scheduler).update, optimizer=view)
            if "step" not in vars(ported):  # as a scheduler marks the optimizer that it is built on
                ported.step = functools.partial(ported.step)
                ported.step._wrapped_by_lr_sched = True  # noqa: SLF001
                undo.callback(delattr, ported, "step")
        yield


@functools.cache
def _ported_on_use(run: ScriptRun, cls: type) -> type:
    members = {"_run": run, "_original": cls, "__module__": cls.__module__, "__doc__": cls.__doc__}
    return type(cls.__name__, (PortedOnUse, cls), members)


def port_all(run: ScriptRun) -> None:
    """Port the optimizers whose parameters are on the device, so that all their state exists."""
    for _, optimizer in run.live_optimizers():
        params = params_of(optimizer)
        if isinstance(optimizer, PortedOnUse) and all(is_on(p, run.backend.device) for p in params):
            optimizer.ensure_port()


class PortedOnUse:
    """The script's optimizer, which is itself until it is needed, and then a view of its port.

    A port needs its parameters on the device, and a script may move them after building this.
    """

    _run: ScriptRun
    _original: Any

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        run, args = self._run, tuple(map(_listed, args))
        kwargs = {k: _listed(v) for k, v in kwargs.items() if k not in _IMPLEMENTATION_SWITCHES}
        given = (
            [*map(_with_copied_groups, args)],
            {k: _with_copied_groups(kwargs[k]) for k in kwargs},
        )
        with run.working():  # any optimizer that it builds is a part of it
            super().__init__(*args, **kwargs)
        vars(self).update(_arguments=given, _edited={})
        run.optimizers.append(weakref.ref(self))  # type: ignore[arg-type]

    def __getattribute__(self, name: str) -> Any:
        ported = object.__getattribute__(self, "__dict__").get("_port")
        if ported is None or name in _OWN or name.startswith("__"):
            return super().__getattribute__(name)
        value = getattr(ported, name)
        return self._run.working()(value) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _OWN and "_port" in vars(self):
            return setattr(vars(self)["_port"], name, value)
        if name not in (*_OWN, "state", "param_groups"):
            vars(self).get("_edited", {})[name] = value
        return super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name not in _OWN and "_port" in vars(self):
            return delattr(vars(self)["_port"], name)
        vars(self).get("_edited", {}).pop(name, None)
        return super().__delattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (self._original,), self._original.__getstate__(self)

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        ported = self.ensure_port()
        _before_step(self._run, self)
        with self._run.working():
            result = ported.step(*args, **kwargs)
        _after_step(self._run, self)
        return result

    step.hooked = True  # type: ignore[attr-defined]  # the port's own step runs torch's hooks

    def state_dict(self) -> Any:
        """In the original's form, except on a wafer, whose tensors only a step may copy."""
        if (ported := vars(self).get("_port")) is None:
            return super().state_dict()  # type: ignore[misc]
        with self._run.working():
            is_traced = self._run.backend.device.type == "lazy"
            return ported.state_dict() if is_traced else original_state_dict(ported)

    def ensure_port(self) -> Any:
        """Its port, which is built at the first call from what the script has made of it."""
        own, run = vars(self), self._run
        if "_port" not in own:
            require_on_device(run, self)  # type: ignore[arg-type]
            prepare_loose_parameters(run)
            with run.working():
                own["_port"] = self._build_port()
            own["state"].clear()
        return own["_port"]

    def _build_port(self) -> Any:
        own = vars(self)
        (args, kwargs), groups = own["_arguments"], own["param_groups"]
        saved = self._original.state_dict(self) if own["state"] else None
        if (window := self._run.job.accumulation_steps) > 1:
            kwargs = kwargs | {"accumulation_steps": window}
        ported = port(self._original)(*args, **kwargs, backend=self._run.backend)
        for added in groups[len(ported.param_groups) :]:
            ported.add_param_group(dict(added))
        for group, built in zip(groups, ported.param_groups, strict=False):
            group.update(built | group)
        ported.param_groups[:] = groups  # which the script may hold, and may have edited
        ported.preinitialize()
        for name, value in own.items():
            if name in own["_edited"]:
                setattr(ported, name, value)
            elif name.startswith("_optimizer_") and name.endswith("_hooks"):
                vars(ported)[name] = value
        if saved is not None:
            ported.load_state_dict(saved)
        return ported


_OWN = ("step", "state_dict", "ensure_port", "_build_port", "_run", "_original")


def _listed(value: Any) -> Any:
    """An argument that can be read twice, as can the parameters of any groups in it."""
    value = list(value) if isinstance(value, Iterator) else value
    for group in value if type(value) in (list, tuple) else ():
        if type(group) is dict and "params" in group:
            group["params"] = _listed(group["params"])
    return value


def _with_copied_groups(value: Any) -> Any:
    """An argument as it is now, since a constructor fills in the groups that it is given."""
    if type(value) not in (list, tuple):
        return value
    return type(value)(dict(group) if type(group) is dict else group for group in value)
