"""Refuses to step an optimizer whose parameters a move to the device has replaced."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from samestep.utils.torch_internals import hidden_from_dynamo

_replaced = WeakIdKeyDictionary()  # empty again, unless something still holds one


def watch_replaced(before: Iterable[Tensor], model: nn.Module) -> None:
    """`model` had the parameters `before`, until `prepare` moved it."""
    kept = set(map(id, model.parameters()))
    for param in before:
        if id(param) not in kept:
            _replaced[param] = True
            _watch_optimizers()


def reinstate(param: Tensor) -> None:
    """`param` is the model's again."""
    _replaced.pop(param, None)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_idle_step)


@hidden_from_dynamo
def _refuse_idle_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    params = [p for group in optimizer.param_groups for p in group["params"]] if _replaced else []
    if params and all(param in _replaced and param.grad is None for param in params):
        raise RuntimeError(
            "Moving a model to this device replaces its parameters, and "
            f"{type(optimizer).__name__} holds the old ones, so it would train nothing. "
            "Build the optimizer after `backend.prepare(model)`."
        )
