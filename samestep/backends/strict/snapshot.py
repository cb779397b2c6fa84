"""Checks what a step does to the state of optimizers and models, which a wafer must carry."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samestep._errors import SetupError
from samestep.backends.strict.history import KEEP_ON_DEVICE
from samestep.backends.strict.trace import StepTrace
from samestep.backends.strict.tracer import Tracer
from samestep.quirks import wafer
from samestep.quirks.findings import CEREBRAS, Finding
from samestep.utils.callers import NOWHERE, Site
from samestep.utils.trees import leaves

_TORCHS_OWN = ("state", "param_groups", "defaults", "_opt_called", "_step_count")


class ValuePath(NamedTuple):
    """The path to one value in an optimizer."""

    owner: str  # "state", "param", "group" or "self"
    key: str
    path: tuple[object, ...]

    def __str__(self) -> str:
        is_attribute = self.owner in ("self", "param")
        return f"`{self.owner}.{self.key}`" if is_attribute else f'`{self.owner}["{self.key}"]`'


def holdings(optimizer: Any, *, state_only: bool = False) -> dict[ValuePath, Any]:
    """Every tensor and number in an optimizer's state, groups and attributes."""
    owners: list[tuple[str, object, Any]] = [
        ("state", _comparable(key), values)
        for key, values in getattr(optimizer, "state", {}).items()
    ]
    if not state_only:
        params = (param for group in optimizer.param_groups for param in group["params"])
        owners += [("param", id(param), {"data": param.detach()}) for param in params]
        owners += [("group", *numbered) for numbered in enumerate(optimizer.param_groups)]
        attributes = {k: v for k, v in vars(optimizer).items() if k not in _TORCHS_OWN}
        owners.append(("self", 0, attributes))
    return {
        ValuePath(owner, str(key), (index, *map(_comparable, path))): leaf
        for owner, index, values in owners
        for key, value in (values if isinstance(values, Mapping) else {index: values}).items()
        if key != "params"
        for path, leaf in leaves(value, depth=3)
        if isinstance(leaf, Tensor | Number)
    }


def _comparable(key: object) -> object:
    return id(key) if isinstance(key, Tensor) else key


@contextlib.contextmanager
def watching_optimizers(tracer: Tracer, ours: Container[Any]) -> Iterator[None]:
    """Add to the block's trace whatever is wrong with the state of optimizers that step in it."""
    watched: dict[int, tuple[Any, StepTrace, dict[ValuePath, Any]]] = {}

    def snapshot(optimizer: Any) -> dict[ValuePath, Any]:
        # The groups and attributes of ours are the host's own records, which no rule can see.
        on_host = tracer.placement.is_on_host
        with tracer.paused():
            held = holdings(optimizer, state_only=optimizer in ours)
            return {
                path: value.tolist() if isinstance(value, Tensor) and on_host(value) else value
                for path, value in held.items()
            }

    def before_step(optimizer: Any, args: object, kwargs: object) -> None:
        if hasattr(optimizer, "step_config") and not optimizer.step_config.communicates:
            raise SetupError(
                f"{type(optimizer).__name__} was built without `backend=`, so it would take the "
                "CPU's shortcuts here, and a wafer would not carry its state. Pass the backend."
            )
        if tracer.trace is not None and id(optimizer) not in watched:
            watched[id(optimizer)] = optimizer, tracer.trace, snapshot(optimizer)

    with register_optimizer_step_pre_hook(before_step):
        yield
    for optimizer, trace, before in watched.values():
        trace.findings += _changes(optimizer, before, snapshot(optimizer), tracer, trace)


def _changes(
    optimizer: Any,
    before: dict[ValuePath, Any],
    after: dict[ValuePath, Any],
    tracer: Tracer,
    trace: StepTrace,
) -> Iterator[Finding]:
    saved = [v for path, v in after.items() if path.owner != "self" and isinstance(v, Tensor)]
    carried = {tracer.origin_of(tensor).serial for tensor in saved}
    for path, value in after.items():
        old = before.get(path)
        if not isinstance(value, Tensor):
            if path in before and (isinstance(old, Tensor) or repr(old) != repr(value)):
                reason = f"{path} changes on the host, but a wafer runs no Python after step 1."
                site = site_of(optimizer, path, changed=True)
                yield Finding("python-counter", *site, reason, KEEP_ON_DEVICE, (CEREBRAS,))
            continue
        origin = tracer.origin_of(value)
        trace.updated.pop(origin.serial, None)  # it is judged here
        site = origin.site or site_of(optimizer, path)
        if not isinstance(old, Tensor):
            trace.settling = True
            yield late_state(path, site)
        elif tracer.origin_of(old).serial != origin.serial:
            reason = (
                f"{path} is replaced by a new tensor, so whatever holds the old one "
                "(a captured graph, a sparsity mask) is left behind."
            )
            yield Finding("replaced-state", *site, reason, "Update it with `copy_`.", (CEREBRAS,))
        elif origin.serial in trace.modified and origin.serial not in carried:
            reason = f"{path} is updated outside `state`, so no wafer would carry it."
            fix = "Keep it in `self.state[param]`."
            yield Finding("late-state", *site, reason, fix, (CEREBRAS,))
        tracer.mark_as_old(value)


def late_state(path: ValuePath, site: Site) -> Finding:
    reason = f"{path} is made during a step, so a wafer would make it anew in every step."
    fix = "Allocate it in `__init__`, on the parameter's device, and update it in place."
    return Finding("late-state", *site, reason, fix, (CEREBRAS,))


def site_of(optimizer: Any, path: ValuePath | None = None, *, changed: bool = False) -> Site:
    """The line that seems to set `path`, failing which the first line of `step`."""
    key = re.escape(path.key) if path else "$^"
    target = rf"""(\[["']{key}["']\]|\.{key})\s*"""
    patterns = [rf"{target}[-+*/]=", rf"{target}=[^=]"] if changed else [rf"{target}=[^=]"]
    cls: type = type(optimizer)
    for pattern in patterns:
        for site, text in _source_lines(cls):
            if re.search(pattern, text):
                return site
    return next((site for site, text in _source_lines(cls) if "def step(" in text), NOWHERE)


@functools.cache
def _source_lines(cls: type) -> list[tuple[Site, str]]:
    """The source of a class's methods, with `step` first and `__init__` last."""
    methods = [
        (name, inspect.unwrap(method))
        for base in cls.__mro__
        if base is not torch.optim.Optimizer
        for name, method in vars(base).items()
        if inspect.isfunction(method)
    ]
    source = []
    for _, method in sorted(methods, key=lambda m: (m[0] != "step", m[0].startswith("__"))):
        with contextlib.suppress(OSError, TypeError):  # typed at a prompt
            lines, first = inspect.getsourcelines(method)
            file = method.__code__.co_filename
            source += [(Site(file, n), text) for n, text in enumerate(lines, first)]
    return source


@contextlib.contextmanager
def watching_models(
    tracer: Tracer, trace: StepTrace, modules: Collection[nn.Module], others: Iterable[Tensor]
) -> Iterator[None]:
    """Add to the block's trace each update that a wafer would lose. It carries `others` too."""
    if not modules:  # without a prepared model, what is carried is unknown
        yield
        return
    carried = list(wafer.carried_by(modules, ()))
    yield
    carried += others
    carried += [tensor.grad for tensor in carried if tensor.is_leaf and tensor.grad is not None]
    safe = {tracer.origin_of(tensor).serial for tensor in carried}
    trace.findings += [
        wafer.lost_update(site)
        for serial, site in trace.updated.items()
        if serial not in safe and not trace.overwritten[serial]
    ]
