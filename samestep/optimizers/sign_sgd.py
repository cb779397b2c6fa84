"""SignSGD and Signum."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from samestep.backends.rules import Options, State, Update
from samestep.optimizers.base import Common, Optimizer, ParamGroup, Params
from samestep.optimizers.schedules import Schedule
from samestep.optimizers.sgd import (
    check_momentum_options,
    restart_new_momentum,
    with_decay,
    with_momentum,
)
from samestep.state.slots import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SignSGD(Optimizer):
    """Bernstein et al., "signSGD: Compressed Optimisation for Non-Convex Problems" (2018).

        w ← w − lr·sign(d),  where d is SGD's direction, decay and momentum included

    With momentum and no dampening it is the paper's Signum.
    """

    elementwise = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        **common: Unpack[Common],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "dampening": dampening,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults, **common)

    def check_options(self, group: ParamGroup) -> None:
        check_momentum_options(group)

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        if group["momentum"] != 0:
            yield Slot("momentum_buffer")

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        direction, changed = with_momentum(with_decay(grad, weight, options), state, options)
        return torch.addcmul(weight, direction.sign(), options.lr, value=-1), changed

    def preinitialize(self) -> None:
        restart_new_momentum(self)
        super().preinitialize()
