"""LAMB."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep.engine.config import Common
from samestep.engine.lifecycle import Params
from samestep.engine.optimizer import Optimizer
from samestep.engine.precision import norm
from samestep.engine.rules.rule import Options, Rule, State, Update
from samestep.engine.rules.schedules import ParamGroup, Schedule
from samestep.engine.validation import require_non_negative
from samestep.optimizers.adam import beta_options, bias_corrections, check_betas, new_moments
from samestep.optimizers.sgd import with_decay
from samestep.state.slots import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LAMB(Optimizer):
    """You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes" (2020).

        u = m̂ / (√v̂ + ε) + λw,  with Adam's corrected moments
        w ← w − lr·q·u,  where q = ‖w‖ / ‖u‖ if both are positive, else 1

    As in the paper, neither ‖w‖ nor the gradient is clipped. With `exclude_bias_and_norm`,
    parameters of fewer than two dimensions use q = 1 and λ = 0. Otherwise q applies at λ = 0 too,
    where timm's takes Adam's step unless it is given `always_adapt=True`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        exclude_bias_and_norm: bool = False,
        **common: Unpack[Common],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "exclude_bias_and_norm": exclude_bias_and_norm,
        }
        super().__init__(params, defaults, **common)

    def check_options(self, group: ParamGroup) -> None:
        check_betas(group)
        require_non_negative(group, "eps", "weight_decay")

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        yield Slot("exp_avg")
        yield Slot("exp_avg_sq")

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        return super().hyperparameters(group) | beta_options(group)

    def rule_for(self, param: Tensor, group: ParamGroup) -> Rule:
        if group["exclude_bias_and_norm"] and param.ndim < 2:
            return Rule(_plain_adam, elementwise=True)
        return Rule(self.rule, any_shape=self.rule is LAMB.rule)

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        direction, changed = _adam_direction(grad, state, options)
        direction = with_decay(direction, weight, options)
        weight_norm, length = norm(weight), norm(direction)
        usable = (weight_norm > 0) & (length > 0)
        trust = torch.where(usable, weight_norm / length, torch.ones_like(length))
        return torch.addcmul(weight, direction, options.lr * trust, value=-1), changed


def _plain_adam(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
    direction, changed = _adam_direction(grad, state, options)
    return torch.addcmul(weight, direction, options.lr, value=-1), changed


def _adam_direction(
    grad: Tensor, state: State, options: Options
) -> tuple[Tensor, dict[str, Tensor]]:
    changed = new_moments(grad, state, options)
    first_bias, second_bias = bias_corrections(state, options)
    denominator = (changed["exp_avg_sq"] / second_bias).sqrt() + options.eps
    return changed["exp_avg"] / first_bias / denominator, changed
