"""Learning rates as functions of the step tensor. Pass one as an optimizer's `lr`.

A schedule gets the number of completed updates as a 0-dim float tensor on the device, and
returns the learning rate likewise. It runs inside the step's graph, so it works on a wafer too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from samestep.engine.rules.schedules import Schedule
from samestep.engine.validation import require_integer, require_number

__all__ = ["Schedule", "cosine", "step_decay", "warmup"]


def warmup(lr: float | Schedule, steps: int) -> Schedule:
    """`lr`, or another schedule, times min(1, (t + 1) / `steps`)."""
    require_integer("steps", steps, at_least=1)
    if not callable(lr):
        require_number("lr", lr, at_least=0)
    return partial(_warmup, lr, steps)


def cosine(lr: float, steps: int, final_lr: float = 0.0) -> Schedule:
    """Half a cosine from `lr` to `final_lr` over `steps` updates, and `final_lr` after that."""
    require_number("lr", lr, at_least=0)
    require_number("final_lr", final_lr, at_least=0)
    require_integer("steps", steps, at_least=1)
    return partial(_cosine, lr, steps, final_lr)


def step_decay(lr: float, milestones: Sequence[int], gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` for each milestone that t has reached."""
    require_number("lr", lr, at_least=0)
    require_number("gamma", gamma, at_least=0)
    for milestone in milestones:
        require_integer("A milestone", milestone, at_least=0)
    return partial(_step_decay, lr, tuple(milestones), gamma)


def _warmup(lr: float | Schedule, steps: int, step: Tensor) -> Tensor:
    return ((step + 1) / steps).clamp(max=1) * (lr(step) if callable(lr) else lr)


def _cosine(lr: float, steps: int, final_lr: float, step: Tensor) -> Tensor:
    progress = (step / steps).clamp(max=1)
    return final_lr + (lr - final_lr) * (1 + torch.cos(math.pi * progress)) / 2


def _step_decay(lr: float, milestones: tuple[int, ...], gamma: float, step: Tensor) -> Tensor:
    decayed = torch.full_like(step, lr)
    for milestone in milestones:
        decayed = torch.where(step >= milestone, decayed * gamma, decayed)
    return decayed
