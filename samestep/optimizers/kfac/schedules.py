"""Per-epoch schedules for K-FAC's damping, its update frequencies and the learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from samestep.checkpoint.objects.generic import OwnState, adapts
from samestep.engine.validation import require_integer, require_number
from samestep.optimizers.kfac.preconditioner import FREQUENCIES, KFAC


class KFACParamScheduler:
    """Multiplies the damping and both update frequencies at given epochs.

    Args:
        preconditioner: its present values are those of epoch 0.
        damping_alpha: what the damping is multiplied by at each milestone.
        damping_schedule: those milestones.
        update_freq_alpha: the same for the frequencies, which are rounded down, to at least 1.
        update_freq_schedule: their milestones.
        start_step: the epoch to start from.
    """

    def __init__(
        self,
        preconditioner: KFAC,
        damping_alpha: float = 1,
        damping_schedule: Iterable[int] | None = None,
        update_freq_alpha: float = 1,
        update_freq_schedule: Iterable[int] | None = None,
        start_step: int = 0,
    ) -> None:
        if not isinstance(preconditioner, KFAC):
            raise ValueError(f"preconditioner must be a KFAC, not {type(preconditioner).__name__}.")
        require_number("damping_alpha", damping_alpha, above=0, below=math.inf)
        require_number("update_freq_alpha", update_freq_alpha, above=0, below=math.inf)
        self._preconditioner = preconditioner
        self._damping = damping_alpha, _milestones("damping_schedule", damping_schedule)
        milestones = _milestones("update_freq_schedule", update_freq_schedule)
        self._frequency = update_freq_alpha, milestones
        group = preconditioner.param_groups[0]
        self._initial = {name: group[name] for name in ("damping", *FREQUENCIES)}
        self.step(start_step)

    def step(self, step: int | None = None) -> None:
        """Go on to the next epoch, or to epoch `step`."""
        if step is not None:
            require_integer("The epoch", step, at_least=0)
        self._epoch: int = self._epoch + 1 if step is None else step
        group = self._preconditioner.param_groups[0]
        group["damping"] = self._initial["damping"] * _decayed(*self._damping, self._epoch)
        for name in FREQUENCIES:
            exact = self._initial[name] * _decayed(*self._frequency, self._epoch)
            group[name] = max(1, math.floor(round(exact, 9)))  # 100 · 0.29 is 28.999…

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and the values of epoch 0."""
        return {"epoch": self._epoch, "initial": dict(self._initial)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, and give the preconditioner that epoch's values."""
        _check_saved(state_dict)
        self._initial = {name: state_dict["initial"][name] for name in self._initial}
        self.step(state_dict["epoch"])


def _check_saved(state_dict: Mapping[str, Any]) -> None:
    require_integer("The saved epoch", state_dict.get("epoch"), at_least=0)
    for name in ("damping", *FREQUENCIES):
        require_number(f"The saved {name}", state_dict.get("initial", {}).get(name), above=0)


@adapts(KFACParamScheduler)
class _SchedulerState(OwnState):
    def check_state(self, state: Any) -> None:
        _check_saved(state)


def warmup_and_decay(
    ranks: int, warmup_epochs: float, lr_decay: Iterable[int] | None
) -> Callable[[int], float]:
    """The lr's multiplier in each epoch: from 1/`ranks` up to 1, then a tenth at each milestone.

    The warm-up is from Goyal et al., "Accurate, large minibatch SGD" (2017).
    """
    require_number("warmup_epochs", warmup_epochs, at_least=0)
    milestones = _milestones("lr_decay", lr_decay)

    def multiplier(epoch: int) -> float:
        if epoch < warmup_epochs:
            return (1 + epoch * (ranks - 1) / warmup_epochs) / ranks
        return _decayed(0.1, milestones, epoch)

    return multiplier


class RateBetweenRuns:
    """`LambdaLR` for backends that trace a step once, and so refuse torch's schedulers.

    A change is seen by the next call of `backend.batches()`, and refused in the middle of one.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, multiplier: Callable[[int], float]
    ) -> None:
        self._optimizer, self._multiplier = optimizer, multiplier
        base_lrs = [group["lr"] for group in optimizer.param_groups]
        self.load_state_dict({"last_epoch": 0, "base_lrs": base_lrs})

    def step(self) -> None:
        self.load_state_dict(self.state_dict() | {"last_epoch": self.last_epoch + 1})

    def get_last_lr(self) -> list[float]:
        return [lr * self._multiplier(self.last_epoch) for lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        # With these keys a `LambdaLR` on another backend can resume from it.
        lambdas = [None] * len(self.base_lrs)
        return {"last_epoch": self.last_epoch, "base_lrs": self.base_lrs, "lr_lambdas": lambdas}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.last_epoch, self.base_lrs = state_dict["last_epoch"], list(state_dict["base_lrs"])
        for group, lr in zip(self._optimizer.param_groups, self.get_last_lr(), strict=True):
            group["lr"] = lr


def _decayed(alpha: float, milestones: list[int], epoch: int) -> float:
    return alpha ** sum(milestone <= epoch for milestone in milestones)


def _milestones(name: str, epochs: Iterable[int] | None) -> list[int]:
    if epochs is not None and (isinstance(epochs, str) or not isinstance(epochs, Iterable)):
        raise ValueError(f"{name} must be a list of epochs, not {epochs!r}.")
    milestones = [] if epochs is None else list(epochs)
    for milestone in milestones:
        require_integer(f"An epoch in {name}", milestone, at_least=0)
    return milestones
