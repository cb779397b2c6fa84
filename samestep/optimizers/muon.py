"""Muon."""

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
from samestep.engine.validation import (
    require_choice,
    require_integer,
    require_non_negative,
    require_number,
)
from samestep.optimizers.sgd import with_decoupled_decay
from samestep.state.slots import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Muon(Optimizer):
    """`torch.optim.Muon`: Jordan et al., "Muon: An optimizer for hidden layers in neural
    networks" (2024).

        b ← μb + (1 − μ)g,  d = μb + (1 − μ)g  with `nesterov`, else b
        w ← w − lr·(s·orthogonalized(d) + λw),  where s depends on the shape and `adjust_lr_fn`

    torch's takes only matrices, and iterates in bfloat16. This iterates in float32, so that
    backends agree. It flattens a kernel to one row per output, and gives parameters of fewer
    than two dimensions SGD's momentum with the same decay.

    `batch_dims` leading dimensions count separate matrices, as in a stack of experts.
    """

    static_options = ("ns_steps", "ns_coefficients", "batch_dims")
    extra_options = ("batch_dims",)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        batch_dims: int = 0,
        **common: Unpack[Common],
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "batch_dims": batch_dims,
        }
        super().__init__(params, defaults, **common)

    def check_options(self, group: ParamGroup) -> None:
        require_non_negative(group, "weight_decay", "momentum", "eps")
        require_integer("ns_steps", group["ns_steps"], at_least=0)
        require_integer("batch_dims", group["batch_dims"], at_least=0)
        if group["adjust_lr_fn"] is not None:
            require_choice("adjust_lr_fn", group["adjust_lr_fn"], ("original", "match_rms_adamw"))
        coefficients = group["ns_coefficients"]
        if not isinstance(coefficients, list | tuple) or len(coefficients) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, not {coefficients!r}.")
        for coefficient in coefficients:
            require_number("Each of ns_coefficients", coefficient)

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        yield Slot("momentum_buffer")

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        return super().hyperparameters(group) | {"momentum_complement": 1 - group["momentum"]}

    def rule_for(self, param: Tensor, group: ParamGroup) -> Rule:
        has_matrices = param.ndim - group["batch_dims"] >= 2
        return Rule(self.rule) if has_matrices else Rule(_plain_momentum, elementwise=True)

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        direction, changed = _momentum(grad * options.momentum_complement, state, options)
        rows = direction.shape[options.batch_dims]
        columns = direction.shape[options.batch_dims + 1 :].numel()
        matrix = direction.reshape((-1, rows, columns) if options.batch_dims else (rows, columns))
        if options.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * max(rows, columns) ** 0.5
        else:
            scale = max(1, rows / columns) ** 0.5
        if rows > columns:
            matrix = _orthogonalized(matrix.transpose(-2, -1), options).transpose(-2, -1)
        else:
            matrix = _orthogonalized(matrix, options)
        step = matrix.reshape(weight.shape) * (options.lr * scale)
        return with_decoupled_decay(weight, options) - step, changed


def _orthogonalized(wide: Tensor, options: Options) -> Tensor:
    """Newton-Schulz iterations, which bring all singular values near 1, in a matrix or a stack."""
    a, b, c = options.ns_coefficients
    size = norm(wide) if wide.ndim == 2 else (wide * wide).sum(2, True).sum(1, True).sqrt()
    wide = wide / torch.maximum(size, options.eps)
    for _ in range(options.ns_steps):
        gram = wide @ wide.transpose(-2, -1)
        wide = a * wide + (b * gram + c * (gram @ gram)) @ wide
    return wide


def _momentum(grad: Tensor, state: State, options: Options) -> tuple[Tensor, dict[str, Tensor]]:
    buffer = torch.addcmul(grad, state["momentum_buffer"], options.momentum)
    direction = torch.addcmul(grad, buffer, options.momentum) if options.nesterov else buffer
    return direction, {"momentum_buffer": buffer}


def _plain_momentum(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
    direction, changed = _momentum(grad, state, options)
    weight = with_decoupled_decay(weight, options)
    return torch.addcmul(weight, direction, options.lr, value=-1), changed
