"""SignSGD, Signum and their majority vote."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep.distributed.buckets import join
from samestep.engine.config import Common
from samestep.engine.gradients.exchange import Exchange, Message
from samestep.engine.lifecycle import Params
from samestep.engine.optimizer import Optimizer
from samestep.engine.rules.param_sets import ParamSetStep
from samestep.engine.rules.rule import Options, Rule, State, Update
from samestep.engine.rules.schedules import ParamGroup, Schedule
from samestep.optimizers.compression.bits import Bits
from samestep.optimizers.sgd import check_momentum_options, with_decay, with_momentum
from samestep.state.slots import Slot, working_dtype

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SignSGD(Optimizer):
    """Bernstein et al., "signSGD: Compressed Optimisation for Non-Convex Problems" (2018) and
    "signSGD with Majority Vote is Communication Efficient and Fault Tolerant" (2019).

        w ← w − lr·sign(d),  where d is SGD's direction, decay and momentum included

    With momentum and no dampening it is the paper's Signum.

    With `majority_vote`, each rank finds d from its own gradient and sends one bit per element.
    The majority's sign is applied, and a tie changes nothing. A zero or NaN votes for each
    side in turn, so that idle elements never drift.
    """

    elementwise = True
    restarting_slots = ("momentum_buffer",)  # as in SGD

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        majority_vote: bool = False,
        **common: Unpack[Common],
    ) -> None:
        self._compresses = bool(majority_vote)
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
        if group.get("majority_vote", self._compresses) != self._compresses:
            raise ValueError("majority_vote holds for the whole optimizer, not for one group.")

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        if group["momentum"] != 0:
            yield Slot("momentum_buffer", per_rank=self._compresses)

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        return super().hyperparameters(group) | {"rank": self.step_config.backend.rank}

    def rule_for(self, param: Tensor, group: ParamGroup) -> Rule:
        votes = self._compresses and self.step_config.backend.world_size > 1
        return Rule(_follow_sign, elementwise=True) if votes else super().rule_for(param, group)

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        direction, changed = _direction(weight, grad, state, options)
        return _follow_sign(weight, direction, state, options)[0], changed

    @property
    def gradient_exchange(self) -> Callable[[ParamSetStep], Exchange] | None:
        return _vote if self._compresses else None


def _vote(step: ParamSetStep) -> Exchange:
    ranks, params = step.backend.world_size, step.params
    if ranks == 1:
        return step.gradients()
    bits = Bits(step.backend)
    (ballots,) = yield [Message(join(list(_ballots(step, bits))))]
    margins = (2 * bits.count_ones(ballots) - ranks).to(working_dtype(params[0].dtype))
    padded = margins.split([math.ceil(param.numel() / 8) * 8 for param in params])
    return [part[: p.numel()].view(p.shape) for part, p in zip(padded, params, strict=True)]


def _ballots(step: ParamSetStep, bits: Bits) -> Iterator[Tensor]:
    for direction, state in zip(step.evaluate(_direction), step.states, strict=True):
        zero_votes_up = (state["step"] % 2 + step.options.rank.to(state["step"].dtype)) % 2 == 0
        yield bits.pack((direction > 0) | (zero_votes_up & ~(direction < 0)))


def _direction(
    weight: Tensor, grad: Tensor, state: State, options: Options
) -> tuple[Tensor, dict[str, Tensor]]:
    return with_momentum(with_decay(grad, weight, options), state, options)


def _follow_sign(weight: Tensor, direction: Tensor, state: State, options: Options) -> Update:
    return torch.addcmul(weight, direction.sign(), options.lr, value=-1), {}
