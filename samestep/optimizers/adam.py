"""Adam and AdamW."""

from __future__ import annotations

import math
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
from samestep.optimizers.sgd import with_decay, with_decoupled_decay
from samestep.state.slots import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Adam(Optimizer):
    """`torch.optim.Adam`: Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).

        g ← g + λw
        m ← β₁m + (1 − β₁)g,  v ← β₂v + (1 − β₂)g²
        w ← w − lr·m̂ / (√v̂ + ε),  where m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ)

    `foreach` and `capturable` are accepted and change nothing, as there is one implementation
    and it never reads the host. `differentiable` is refused.
    """

    elementwise = True
    extra_options = ("decoupled_weight_decay", "maximize")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        **common: Unpack[Common],
    ) -> None:
        refuse_differentiable(differentiable)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, **common)

    def check_options(self, group: ParamGroup) -> None:
        check_betas(group)
        require_non_negative(group, "eps", "weight_decay")

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        yield Slot("exp_avg")
        yield Slot("exp_avg_sq")
        if group["amsgrad"]:
            yield Slot("max_exp_avg_sq")

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        return super().hyperparameters(group) | beta_options(group)

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        grad = -grad if options.maximize else grad
        if options.decoupled_weight_decay:
            weight = with_decoupled_decay(weight, options)
        else:
            grad = with_decay(grad, weight, options)
        changed = new_moments(grad, state, options)
        second = changed["exp_avg_sq"]
        if options.amsgrad:
            second = changed["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], second)
        first_bias, second_bias = bias_corrections(state, options)
        root = second_bias.sqrt()  # correcting the scalars spares two passes over the elements
        step = changed["exp_avg"] / (second.sqrt() + options.eps * root)
        return torch.addcmul(weight, step, options.lr * root / first_bias, value=-1), changed


class AdamW(Adam):
    """`torch.optim.AdamW`: Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).

    Adam, with w ← w − lr·λw in place of g ← g + λw.
    """

    rule = staticmethod(Adam.rule)  # marks it as an algorithm of its own, for `load_state_dict`

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **more: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **more
        )

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        return super().hyperparameters(group) | {"decoupled_weight_decay": True}


def check_betas(group: ParamGroup) -> None:
    """Raise a `ValueError` unless `betas` is two numbers in [0, 1)."""
    if not isinstance(group["betas"], list | tuple) or len(group["betas"]) != 2:
        raise ValueError(f"betas must be a pair of numbers, not {group['betas']!r}.")
    for index, beta in enumerate(group["betas"]):
        require_number(f"betas[{index}]", beta, at_least=0, below=1)


def beta_options(group: ParamGroup) -> dict[str, Any]:
    """1 − β and log β, from the host: in float32, a β of 0.999 leaves them only five digits."""
    betas = [float(beta) for beta in group["betas"]]
    return {
        "beta_complements": [1 - beta for beta in betas],
        "log_betas": [math.log(max(beta, 1e-300)) for beta in betas],
    }


def new_moments(grad: Tensor, state: State, options: Options) -> dict[str, Tensor]:
    """The moving averages of g and g²."""
    (beta1, beta2), (rest1, rest2) = options.betas, options.beta_complements
    return {
        "exp_avg": torch.addcmul(grad * rest1, state["exp_avg"], beta1),
        "exp_avg_sq": torch.addcmul(state["exp_avg_sq"] * beta2, grad * rest2, grad),
    }


def bias_corrections(state: State, options: Options) -> list[Tensor]:
    """1 − βᵗ for both betas, with t counting this step."""
    step = state["step"] + 1
    return [-torch.expm1(step.to(log.dtype) * log) for log in options.log_betas]
