"""SignSGD, Signum and their majority vote."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep.distributed.buckets import join
from samestep.engine.optimizer import Common, ParamGroup, Params
from samestep.engine.plan import Job
from samestep.engine.rules import Options, Rule, State, StepDecision, Update, commit, evaluate
from samestep.optimizers.compression.base import CompressingOptimizer
from samestep.optimizers.compression.bits import Bits
from samestep.optimizers.compression.exchange import Message
from samestep.optimizers.schedules import Schedule
from samestep.optimizers.sgd import (
    check_momentum_options,
    restart_new_momentum,
    with_decay,
    with_momentum,
)
from samestep.state.slots import Slot, working_dtype

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SignSGD(CompressingOptimizer):
    """Bernstein et al., "signSGD: Compressed Optimisation for Non-Convex Problems" (2018) and
    "signSGD with Majority Vote is Communication Efficient and Fault Tolerant" (2019).

        w ← w − lr·sign(d),  where d is SGD's direction, decay and momentum included

    With momentum and no dampening it is the paper's Signum.

    With `majority_vote`, each rank finds d from its own gradient and sends one bit an entry.
    The majority's sign is applied, and a tie changes nothing. A zero or NaN votes for each
    side in turn, so that idle entries never drift.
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

    def preinitialize(self) -> None:
        restart_new_momentum(self)
        super().preinitialize()

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        return super().hyperparameters(group) | {"rank": self._backend.rank}

    def rule_for(self, param: Tensor, group: ParamGroup) -> Rule:
        return Rule(_follow_sign if self._sends_messages else self.rule, elementwise=True)

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        direction, changed = _direction(weight, grad, state, options)
        return _follow_sign(weight, direction, state, options)[0], changed

    @property
    def _sends_messages(self) -> bool:
        return self._compresses and self._backend.world_size > 1  # one rank needs no vote

    def _encode(self, job: Job, gate: StepDecision) -> list[Message]:
        rule, bits, ballots = Rule(_direction), Bits(self._backend), []
        for param, grad, state in zip(*job.active(), strict=True):
            sparse = job.cohort.sparse_names
            direction, writes = evaluate(rule, param, grad, state, job.options, gate, sparse)
            assert direction is not None
            in_doubt = (state["step"] + job.options.rank.to(state["step"].dtype)) % 2 == 0
            ballots.append(bits.pack((direction > 0) | (in_doubt & ~(direction < 0))))
            commit(writes, gate.proceed)
        return [Message(join(ballots))]

    def _decode(self, job: Job, replies: list[Tensor]) -> list[Tensor]:
        params = job.active().params
        ones = Bits(self._backend).count_ones(replies[0])
        margins = (2 * ones - self._backend.world_size).to(working_dtype(params[0].dtype))
        padded = margins.split([math.ceil(param.numel() / 8) * 8 for param in params])
        return [part[: p.numel()].view(p.shape) for part, p in zip(padded, params, strict=True)]


def _direction(
    weight: Tensor, grad: Tensor, state: State, options: Options
) -> tuple[Tensor, dict[str, Tensor]]:
    return with_momentum(with_decay(grad, weight, options), state, options)


def _follow_sign(weight: Tensor, direction: Tensor, state: State, options: Options) -> Update:
    return torch.addcmul(weight, direction.sign(), options.lr, value=-1), {}
