"""Lion."""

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
from samestep.engine.validation import require_non_negative
from samestep.optimizers.adam import beta_options, check_betas
from samestep.optimizers.sgd import with_decoupled_decay
from samestep.state.slots import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Lion(Optimizer):
    """Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023).

    w ← w − lr·(sign(β₁m + (1 − β₁)g) + λw)
    m ← β₂m + (1 − β₂)g
    """

    elementwise = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **common)

    def check_options(self, group: ParamGroup) -> None:
        check_betas(group)
        require_non_negative(group, "weight_decay")

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        yield Slot("exp_avg")

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        return super().hyperparameters(group) | beta_options(group)

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        direction, average = (
            torch.addcmul(grad * rest, state["exp_avg"], beta)
            for beta, rest in zip(options.betas, options.beta_complements, strict=True)
        )
        weight = with_decoupled_decay(weight, options)
        return torch.addcmul(weight, direction.sign(), options.lr, value=-1), {"exp_avg": average}
