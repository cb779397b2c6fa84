"""LARS: layer-wise adaptive rate scaling."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from samestep.engine.config import Common
from samestep.engine.lifecycle import Params
from samestep.engine.optimizer import Optimizer
from samestep.engine.precision import norm
from samestep.engine.rules.rule import Options, Rule, State, Update
from samestep.engine.rules.schedules import ParamGroup, Schedule
from samestep.engine.validation import require_non_negative, require_number
from samestep.optimizers.sgd import with_decay
from samestep.state.slots import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LARS(Optimizer):
    """You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks" (2017).

        q = η‖w‖ / (‖g‖ + λ‖w‖ + ε)  where both norms are positive, else 1
        b ← μb + g + λw
        w ← w − lr·q·b

    The trust ratio q acts after momentum, so an all-zero gradient applies the whole buffer
    unscaled. `trust_before_momentum` selects the commoner b ← μb + q(g + λw), w ← w − lr·b.
    With `exclude_bias_and_norm`, parameters of fewer than two dimensions use q = 1 and λ = 0.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        eta: float = 0.001,
        eps: float = 1e-8,
        exclude_bias_and_norm: bool = True,
        trust_before_momentum: bool = False,
        **common: Unpack[Common],
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "eta": eta,
            "eps": eps,
            "exclude_bias_and_norm": exclude_bias_and_norm,
            "trust_before_momentum": trust_before_momentum,
        }
        super().__init__(params, defaults, **common)

    def check_options(self, group: ParamGroup) -> None:
        for name in ("lr", "eta", "eps"):
            require_number(name, group[name], above=0)
        require_non_negative(group, "weight_decay", "momentum")

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        yield Slot("momentum_buffer")

    def rule_for(self, param: Tensor, group: ParamGroup) -> Rule:
        if group["exclude_bias_and_norm"] and param.ndim < 2:
            return Rule(_plain_momentum, elementwise=True)
        return Rule(self.rule, any_shape=self.rule is LARS.rule)

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        weight_norm, grad_norm = norm(weight), norm(grad)
        trust = weight_norm / (grad_norm + options.weight_decay * weight_norm + options.eps)
        usable = (weight_norm > 0) & (grad_norm > 0)
        trust = torch.where(usable, options.eta * trust, torch.ones_like(trust))
        grad = with_decay(grad, weight, options)
        if options.trust_before_momentum:
            return _plain_momentum(weight, trust * grad, state, options)
        return _momentum_step(weight, grad, state, options, options.lr * trust)


def _plain_momentum(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
    return _momentum_step(weight, grad, state, options, options.lr)


def _momentum_step(
    weight: Tensor, grad: Tensor, state: State, options: Options, lr: Tensor
) -> Update:
    buffer = torch.addcmul(grad, state["momentum_buffer"], options.momentum)
    return torch.addcmul(weight, buffer, lr, value=-1), {"momentum_buffer": buffer}
