"""Keeps what a release pickled opening: names that have moved, and attributes that have changed.

Everything here is named by a string, so nothing is imported until a pickle asks for it.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

Attributes = dict[str, Any]

#: Old `module:name` to new, where `*` is any name. An old module that still exists is imported
#: with samestep, so it must import no vendor.
MOVED = {
    # 0.1.0
    "samestep.backends.cerebras:_announce_model": "samestep._migrations:nothing",
    "samestep.backends.collectives:*": "samestep.distributed.collectives:*",
    "samestep.backends.rules:*": "samestep.engine.rules.rule:*",
    "samestep.backends.xla:XLABackend": "samestep.backends.xla.backend:*",
    "samestep.optimizers.base:*": "samestep.engine.optimizer:*",
    "samestep.optimizers.rates:Rates": "samestep._migrations:Retired",
    # 0.2.0
    "samestep.backends.drift:DriftWatch": "samestep._migrations:nothing",
    "samestep.backends.findings:Finding": "samestep.quirks.findings:*",
    "samestep.backends.findings:PortabilityError": "samestep.quirks.findings:*",
    "samestep.backends.loop.batch_norm:_Synchronized": "samestep.loop.batch_norm:*",
    "samestep.backends.loop.records:Carried": "samestep.loop.loop_state:*",
    "samestep.backends.mends.mender:Mender": "samestep.quirks.mends.mender:*",
    "samestep.compat_tests.checking.report:Report": "samestep.compat_tests.checking:CheckReport",
    "samestep.engine.ema:EMA": "samestep.optimizers.ema:*",
    "samestep.engine.rules:OptionLayout": "samestep.engine.rules.rule:*",
    "samestep.engine.rules:Rule": "samestep.engine.rules.rule:*",
    "samestep.engine.schedules:Scheduled": "samestep.engine.rules.schedules:*",
    "samestep.engine.schedules:Schedules": "samestep.engine.rules.schedules:*",
    "samestep.engine.tables:OptionTable": "samestep.engine.rules.option_tables:*",
    "samestep.optimizers.kfac.report:Report": "samestep.optimizers.kfac.report:KFACReport",
    "samestep.porting.graph:Key": "samestep.porting.ir.graph:*",
    "samestep.porting.graph:Owner": "samestep.porting.ir.graph:*",
    "samestep.porting.graph:TensorKind": "samestep.porting.ir.graph:*",
    "samestep.porting.instances:Recipe": "samestep.porting.capture.instances:ConstructorArgs",
    "samestep.porting.machine:Habits": "samestep.porting.capture.machine:Traits",
    "samestep.state.dormant:Dormant": "samestep.state.lazy_fill:LazyFill",
    "samestep.state.errors:CheckpointError": "samestep._errors:*",
    "samestep.state.foreign.torch_files:Unordered": "samestep.checkpoint.convert.torch_files:*",
}

#: A subclass of dict, which `convert` of 0.2.0 left in files for torch.
UNORDERED = "samestep.state.foreign.torch_files.Unordered"


class Retired:
    """Stands for a deleted class, and holds its attributes until an upgrade takes them."""


def nothing(*args: object) -> None:
    """Stands for a deleted hook, or a deleted class that was pickled as a call."""


def install() -> None:
    """Let the old modules give the names in `MOVED`."""
    for old in {path.partition(":")[0] for path in MOVED}:
        try:
            module = importlib.import_module(old)
        except ModuleNotFoundError:
            module = sys.modules[old] = ModuleType(old)
        vars(module)["__getattr__"] = partial(_moved, old)


def _moved(module: str, name: str) -> Any:
    new = MOVED.get(f"{module}:{name}", MOVED.get(f"{module}:*"))
    if new is None or name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(new.replace("*", name))


def upgraded(obj: object, attributes: Attributes) -> Attributes:
    """For a `__setstate__`: the pickled `attributes`, as `obj` has them today."""
    attributes = dict(attributes)
    for cls in reversed(type(obj).__mro__):
        if upgrade := _UPGRADES.get(f"{cls.__module__}:{cls.__qualname__}"):
            upgrade(obj, attributes)
    return attributes


def _optimizer(optimizer: Any, attributes: Attributes) -> None:
    if not isinstance(attributes.get("_rates"), Retired):  # only 0.1.0 has that
        return
    keywords = ("max_grad_norm", "skip_nonfinite", "fp16_exchange", "fused")
    config = resolve_name("samestep.engine.config:StepConfig")(
        *(attributes.pop(name) for name in ("_backend", "_communicates", "_window")),
        **{name: attributes.pop(f"_{name}") for name in keywords},
    )
    rates, groups = vars(attributes.pop("_rates")), attributes["param_groups"]
    schedules = resolve_name("samestep.engine.rules.schedules")
    attributes["_schedules"] = schedules.Schedules(
        schedules.Scheduled(groups[index], schedule, rates["_shown"][index])
        for index, schedule in rates["_schedules"].items()
    )
    store = resolve_name("samestep.state.store:StateStore")("updates", optimizer.restarting_slots)
    store.slots, store.masked = attributes.pop("_slots"), attributes.pop("_masked")
    store.shared = attributes.pop("_shared_state")
    store.updates = int(store.counter)
    del attributes["_constructed"]
    attributes.update(step_config=config, state_store=store, _joining=None, _claimed=set())


def _muon(optimizer: object, attributes: Attributes) -> None:
    for group in (attributes["defaults"], *attributes["param_groups"]):
        group.setdefault("batch_dims", 0)  # 0.1.0


def _backend(backend: object, attributes: Attributes) -> None:
    for name in ("_drift_watch", "_home_thread"):
        attributes.pop(name, None)  # 0.2.0


def _accelerator(backend: object, attributes: Attributes) -> None:
    for name in ("_has_autocast", "_casts"):
        attributes.setdefault(name, True)  # 0.1.0, which had only CUDA


def _xla(backend: object, attributes: Attributes) -> None:
    if "_mender" not in attributes:  # 0.1.0
        vendor = resolve_name("samestep.quirks.findings:XLA")
        attributes["_mender"] = resolve_name("samestep.quirks.mends:Mender")(vendor)


#: By today's name of the class. Each edits the attributes in place, and leaves today's alone.
_UPGRADES: dict[str, Callable[[Any, Attributes], None]] = {
    "samestep.backends.base:Backend": _backend,
    "samestep.backends.torch_native:AcceleratorBackend": _accelerator,
    "samestep.backends.xla.backend:XLABackend": _xla,
    "samestep.engine.lifecycle:ManagedOptimizer": _optimizer,
    "samestep.optimizers.muon:Muon": _muon,
}
