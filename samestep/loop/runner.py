"""Adds the loop's services to `prepare`, `step` and `batches`, whoever has written them.

A third-party backend may override these without calling ours, and knows nothing of the services.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from samestep._errors import UsageError
from samestep.loop import batch_norm
from samestep.loop.batching import resumable_batches
from samestep.loop.bodies import Iterations
from samestep.loop.dropout.mode import dropout_set_aside, portable_dropout
from samestep.loop.interface import Runner
from samestep.loop.left_behind import watch_replaced
from samestep.loop.loop_state import add_model, loop_state
from samestep.utils.callers import warn

Method = Callable[..., Any]
#: Callbacks for several ranks. The engine registers them, since this layer cannot import it.
after_prepare: list[Callable[[Any, nn.Module, bool], None]] = []
before_evaluation: list[Callable[[Any], None]] = []


def serve(cls: type) -> None:
    """Wrap the methods that the backend class `cls` has, unless that has been done."""
    services: dict[str, Method] = {
        "prepare": _prepare,
        "step": _step,
        "run_update": _run_update,
        "evaluate": _evaluate,
        "batches": _batches,
    }
    for name, service in services.items():
        method = inspect.getattr_static(cls, name)
        if inspect.isfunction(method) and getattr(method, "served", None) is not method:
            setattr(cls, name, _served(name, method, service))


def _served(name: str, method: Method, service: Method) -> Method:
    @functools.wraps(method)
    def call(backend: Runner, /, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(method, backend)
        outermost = getattr(type(backend), name)
        if outermost is not call and getattr(outermost, "served", None) is outermost:
            return own(*args, **kwargs)  # reached by `super()`, so the service has run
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
    if any(isinstance(arg, Optimizer) for arg in (model, *args)):
        raise UsageError(
            "backend.prepare takes only a model. Build the optimizer afterwards, and pass the "
            "loader to backend.batches."
        )
    if (iterations := loop_state(backend).iterations) and not iterations.in_for_loop:
        iterations.leave()  # `next` took a batch to look at, and no step follows
    before = list(model.parameters())
    prepared: nn.Module = own(model, *args, **kwargs)
    module = prepared if isinstance(prepared, nn.Module) else model
    watch_replaced(before, module)
    if synchronized:
        batch_norm.synchronize(backend, module)
    add_model(backend, module)
    for service in after_prepare if backend.world_size > 1 else ():
        service(backend, module, averaged)
    return prepared


def _evaluate(backend: Runner, own: Method, *args: Any, **kwargs: Any) -> Any:
    if backend.world_size > 1 and not loop_state(backend).in_step:  # in a step, evaluate raises
        for service in before_evaluation:
            service(backend)
    return own(*args, **kwargs)


def _batches(backend: Runner, own: Method, *args: Any, **kwargs: Any) -> Any:
    loop_state(backend).has_had_a_step = True
    batches = resumable_batches(backend, own, *args, **kwargs)
    return batches.as_steps(functools.partial(Iterations, backend))


def _step(backend: Runner, own: Method, function: Method, *args: Any, **kwargs: Any) -> Any:
    state = loop_state(backend)
    state.has_had_a_step = True

    @functools.wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        if state.in_step:  # nested in another step
            return function(*args, **kwargs)
        state.in_step = True
        try:
            if state.portable is None:
                return function(*args, **kwargs)
            with portable_dropout(state.portable, backend.world_size, (args, kwargs)):
                return function(*args, **kwargs)
        finally:
            state.in_step = False

    marked = own(step, *args, **kwargs)

    @functools.wraps(marked)
    def in_loop(*args: Any, **kwargs: Any) -> Any:
        if state.iterations is not None and not state.in_step:
            state.iterations.mark()
        return marked(*args, **kwargs)

    return in_loop


def _run_update(backend: Runner, own: Method, *args: Any, **kwargs: Any) -> Any:
    state = loop_state(backend)
    if state.portable is not None and not state.has_had_a_step:
        state.has_had_a_step = True  # so that it warns once
        warn(
            "Portable dropout acts only in a loop over backend.batches, or in a function marked "
            "@backend.step, and this program has neither."
        )
    with dropout_set_aside():  # an optimizer drops nothing, and need not pay for the mode
        return own(*args, **kwargs)
