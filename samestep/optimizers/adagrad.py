"""Adagrad."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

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


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`: Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online
    Learning and Stochastic Optimization" (2011). Unlike torch's, it takes only dense gradients.

        g ← g + λw,  s ← s + g²
        w ← w − lr / (1 + t·lr_decay) · g / (√s + ε)
    """

    elementwise = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        **common: Unpack[Common],
    ) -> None:
        refuse_differentiable(differentiable)
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
        }
        super().__init__(params, defaults, **common)

    def check_options(self, group: ParamGroup) -> None:
        require_non_negative(group, "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        yield Slot("sum", initial=group["initial_accumulator_value"])

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        grad = with_decay(-grad if options.maximize else grad, weight, options)
        total = torch.addcmul(state["sum"], grad, grad)
        lr = options.lr / (1 + state["step"].to(weight.dtype) * options.lr_decay)
        direction = grad / (total.sqrt() + options.eps)
        return torch.addcmul(weight, direction, lr, value=-1), {"sum": total}
