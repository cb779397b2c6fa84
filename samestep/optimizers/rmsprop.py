"""RMSprop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep.engine.config import Common
from samestep.engine.lifecycle import Params
from samestep.engine.optimizer import Optimizer
from samestep.engine.rules.rule import Options, State, Update
from samestep.engine.rules.schedules import ParamGroup, Schedule
from samestep.engine.validation import refuse_differentiable, require_non_negative
from samestep.optimizers.sgd import with_decay
from samestep.state.slots import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`: Hinton's lecture 6 (2012), and Graves (2013) for `centered`.

        g ← g + λw,  v ← αv + (1 − α)g²
        b ← μb + g / (√v + ε),  with the square of g's moving average taken from v if `centered`
        w ← w − lr·b

    Where rounding makes a centered variance negative, torch gives NaN and this uses 0.
    `capturable` and `foreach` change nothing.
    """

    elementwise = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **common: Unpack[Common],
    ) -> None:
        refuse_differentiable(differentiable)
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "maximize": maximize,
        }
        super().__init__(params, defaults, **common)

    def check_options(self, group: ParamGroup) -> None:
        require_non_negative(group, "alpha", "eps", "weight_decay", "momentum")

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        yield Slot("square_avg")
        if group["momentum"] != 0:
            yield Slot("momentum_buffer")
        if group["centered"]:
            yield Slot("grad_avg")

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        return super().hyperparameters(group) | {"alpha_complement": 1 - group["alpha"]}

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        grad = with_decay(-grad if options.maximize else grad, weight, options)
        taken = grad * options.alpha_complement
        variance = torch.addcmul(state["square_avg"] * options.alpha, taken, grad)
        changed = {"square_avg": variance}
        if options.centered:
            mean = changed["grad_avg"] = torch.addcmul(taken, state["grad_avg"], options.alpha)
            variance = torch.addcmul(variance, mean, mean, value=-1).clamp(min=0)
        direction = grad / (variance.sqrt() + options.eps)
        if "momentum_buffer" in state:
            direction = torch.addcmul(direction, state["momentum_buffer"], options.momentum)
            changed["momentum_buffer"] = direction
        return torch.addcmul(weight, direction, options.lr, value=-1), changed
