"""Keeps optimizers off the weights of experts that got no token.

In torch their `.grad` stays None, so neither momentum nor decay moves them. A graph with fixed
shapes gives them zeros instead, and flags that tell whether those are real.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samestep.backends.base import Backend
from samestep.engine.gradients.prepared_models import backend_of
from samestep.engine.rules.param_sets import SetInputs
from samestep.engine.rules.rule import commit
from samestep.quirks.mends.experts import turn_flags


def _have_gradients(grads: Mapping[Tensor, Any], backend: Backend | None) -> dict[Tensor, Tensor]:
    """For the experts' weights among these, whether torch would have given them a gradient."""
    flags = turn_flags.take(p for p, grad in grads.items() if grad is not None)
    if not flags:
        return {}
    # A weight that is also used outside the experts' loop has a gradient from there.
    counts = [sum(flag.float() for flag in [*flags[p], (grads[p] != 0).any()]) for p in flags]
    total = torch.stack(counts)
    if backend is not None and backend.world_size > 1:
        total = backend.all_reduce(total, name="busy experts")
    return dict(zip(flags, (total > 0).unbind(), strict=True))


@contextlib.contextmanager
def left_alone(work: Sequence[SetInputs], backend: Backend) -> Iterator[None]:
    """Undo, on the device, what the block does to idle experts' weights and state."""
    if not turn_flags.exist():
        yield
        return
    grads = {p: g for part in work for p, g in zip(part.members.params, part.grads, strict=True)}
    busy = _have_gradients(grads, backend)
    before = {
        param: [(tensor, tensor.clone()) for tensor in (param, *state.values())]
        for part in work
        for param, state in zip(part.members.params, part.members.states, strict=True)
        if param in busy
    }
    yield
    for param, writes in before.items():
        commit(writes, proceed=~busy[param])


def drop_gradients(params: list[Tensor], backend: Backend | None) -> None:
    """Set idle experts' to None, by a host read, for an optimizer that keeps counts on the host."""
    if turn_flags.exist() and (busy := _have_gradients({p: p.grad for p in params}, backend)):
        for param, is_busy in zip(busy, torch.stack(list(busy.values())).tolist(), strict=True):
            param.grad = param.grad if is_busy else None


def _before_any_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if hasattr(optimizer, "step_config") or torch.compiler.is_dynamo_compiling():
        return None
    params = [param for group in optimizer.param_groups for param in group["params"]]
    drop = functools.partial(drop_gradients, params, backend_of(params))
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return drop()

    def dropping_closure() -> Any:
        loss = closure()
        drop()
        return loss

    if len(args) > 1:
        return (args[0], dropping_closure, *args[2:]), kwargs
    return args, kwargs | {"closure": dropping_closure}


turn_flags.on_first_use.append(
    functools.partial(register_optimizer_step_pre_hook, _before_any_step)
)
