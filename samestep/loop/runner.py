"""Adds the loop's services to `prepare`, `step` and `batches`, whoever has written them.

An outside backend may override these without calling ours, and knows nothing of the services.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from samestep.loop import batch_norm
from samestep.loop.batching import resumable_batches
from samestep.loop.dropout.mode import dropout_set_aside, portable_dropout
from samestep.loop.interface import Runner
from samestep.loop.loop_state import add_model, loop_state

Method = Callable[..., Any]
#: Where the engine, which lies above the backends, joins in on several ranks.
after_prepare: list[Callable[[Any, nn.Module, bool], None]] = []
before_evaluation: list[Callable[[Any], None]] = []


def serve(kind: type) -> None:
    """Wrap the methods that the backend class `kind` has, unless that has been done."""
    services: dict[str, Method] = {
        "prepare": _prepare,
        "step": _step,
        "run_update": _run_update,
        "evaluate": _evaluate,
        "batches": resumable_batches,
    }
    for name, service in services.items():
        method = inspect.getattr_static(kind, name)
        if inspect.isfunction(method) and getattr(method, "served", None) is not method:
            setattr(kind, name, _served(name, method, service))


def _served(name: str, method: Method, service: Method) -> Method:
    @functools.wraps(method)
    def call(backend: Runner, /, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(method, backend)
        first = getattr(type(backend), name)
        if first is not call and getattr(first, "served", None) is first:  # reached by `super()`
            return own(*args, **kwargs)
        return service(backend, own, *args, **kwargs)

    vars(call)["served"] = call
    return call


def _prepare(
    backend: Runner, own: Method, model: nn.Module, *args: Any, **kwargs: Any
) -> nn.Module:
    synchronized = kwargs.get("sync_batch_norm", False)
    averaged = kwargs.get("average_gradients", True)
    for unknown in {"sync_batch_norm", "average_gradients"} - {*inspect.signature(own).parameters}:
        kwargs.pop(unknown, None)
    prepared: nn.Module = own(model, *args, **kwargs)
    module = prepared if isinstance(prepared, nn.Module) else model
    if synchronized:
        batch_norm.synchronize(backend, module)
    add_model(backend, module)
    for service in after_prepare if backend.world_size > 1 else ():
        service(backend, module, averaged)
    return prepared


def _evaluate(backend: Runner, own: Method, *args: Any, **kwargs: Any) -> Any:
    if backend.world_size > 1 and not loop_state(backend).in_step:  # where it is refused
        for service in before_evaluation:
            service(backend)
    return own(*args, **kwargs)


def _step(backend: Runner, own: Method, function: Method, *args: Any, **kwargs: Any) -> Any:
    record = loop_state(backend)

    @functools.wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        if record.in_step:  # part of a larger one
            return function(*args, **kwargs)
        record.in_step = True
        try:
            if record.portable is None:
                return function(*args, **kwargs)
            with portable_dropout(record.portable, backend.world_size, (args, kwargs)):
                return function(*args, **kwargs)
        finally:
            record.in_step = False

    return own(step, *args, **kwargs)


def _run_update(backend: Runner, own: Method, *args: Any, **kwargs: Any) -> Any:
    with dropout_set_aside():  # an optimizer drops nothing, and need not pay for the watch
        return own(*args, **kwargs)
