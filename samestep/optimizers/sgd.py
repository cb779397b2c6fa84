"""Stochastic gradient descent with momentum."""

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
from samestep.engine.validation import refuse_differentiable, require_non_negative, require_number
from samestep.state.slots import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SGD(Optimizer):
    """`torch.optim.SGD`: Sutskever et al., "On the importance of initialization and momentum
    in deep learning" (2013).

        d = g + λw
        b ← μb + (1 − τ)d,  undampened at the first step
        w ← w − lr·b,  or  w − lr·(d + μb)  with `nesterov`

    `dampen_first_step` dampens that step too, as Cerebras's SGD does. `foreach` changes nothing.
    """

    elementwise = True
    extra_options = ("dampen_first_step", "maximize")
    restarting_slots = ("momentum_buffer",)  # so that the first step with momentum is undampened

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        dampen_first_step: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        **common: Unpack[Common],
    ) -> None:
        refuse_differentiable(differentiable)
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "dampen_first_step": dampen_first_step,
        }
        super().__init__(params, defaults, **common)

    def check_options(self, group: ParamGroup) -> None:
        check_momentum_options(group)

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        if group["momentum"] != 0:
            yield Slot("momentum_buffer")

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        grad = with_decay(-grad if options.maximize else grad, weight, options)
        direction, changed = with_momentum(grad, state, options, options.dampen_first_step)
        return torch.addcmul(weight, direction, options.lr, value=-1), changed

    def state_dict(self) -> dict[str, Any]:
        packed = super().state_dict()
        # torch's SGD detects a first step by its missing buffer, which matters with dampening.
        for group in packed["param_groups"]:
            if group["dampening"] and not group["dampen_first_step"] and "samestep" in packed:
                for state in (packed["state"].get(key, {}) for key in group["params"]):
                    if "momentum_buffer" in state and state["step"] == 0:
                        state["momentum_buffer"] = None
        return packed


def with_decay(grad: Tensor, weight: Tensor, options: Options) -> Tensor:
    """g + λw."""
    if not options.uses("weight_decay"):
        return grad
    return torch.addcmul(grad, weight, options.weight_decay)


def with_decoupled_decay(weight: Tensor, options: Options) -> Tensor:
    """w − lr·λw."""
    if not options.uses("weight_decay"):
        return weight
    return torch.addcmul(weight, weight, options.lr * options.weight_decay, value=-1)


def with_momentum(
    grad: Tensor, state: State, options: Options, dampen_first_step: bool = False
) -> tuple[Tensor, dict[str, Tensor]]:
    """SGD's direction, and the new momentum buffer if there is one."""
    if "momentum_buffer" not in state:
        return grad, {}
    taken = grad
    if options.uses("dampening"):
        dampening = options.dampening
        if not dampen_first_step:
            dampening = dampening * (state["step"] > 0).to(dampening.dtype)
        taken = grad * (1 - dampening)
    buffer = torch.addcmul(taken, state["momentum_buffer"], options.momentum)
    direction = torch.addcmul(grad, buffer, options.momentum) if options.nesterov else buffer
    return direction, {"momentum_buffer": buffer}


def check_momentum_options(group: ParamGroup) -> None:
    """The checks that all relatives of SGD share."""
    require_non_negative(group, "momentum", "weight_decay")
    require_number("dampening", group["dampening"])
    if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
        raise ValueError("nesterov needs a momentum above 0 and no dampening.")
