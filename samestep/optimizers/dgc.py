"""Deep Gradient Compression."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep.distributed.buckets import join, split_like
from samestep.engine.config import Common
from samestep.engine.gradients.exchange import Exchange, Message
from samestep.engine.lifecycle import Params
from samestep.engine.optimizer import Optimizer
from samestep.engine.rules.param_sets import ParamSetStep
from samestep.engine.rules.rule import Options, Rule, State, Update
from samestep.engine.rules.schedules import ParamGroup, Schedule
from samestep.engine.rules.sparse_grads import FEW, SparseGrads
from samestep.engine.validation import require_integer, require_number
from samestep.optimizers.compression.elements import take
from samestep.optimizers.compression.top_k import top_k
from samestep.optimizers.dgc_memory import check_clipping, correct_momentum
from samestep.optimizers.sgd import check_momentum_options, with_momentum
from samestep.state.slots import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FP16_MAX = torch.finfo(torch.float16).max


class DGCSGD(Optimizer):
    """Lin et al., "Deep Gradient Compression: Reducing the Communication Bandwidth for
    Distributed Training" (2018).

        u ← μu + g,  v ← v + u                      on each rank
        ĝ = the mean over ranks of v's top ⌈rn⌉     which are then cleared from v and u
        w ← w − lr·(ĝ + d)                          where d is SGD's direction for the decay alone

    The top elements are exact, where the paper estimates a threshold from a sample. Parameters
    of fewer than two dimensions, and all at ratio 1, are averaged densely.

    Args:
        compress_ratio: r, the share of elements to send. A value above 1 means 1/r.
        gradient_clipping: a function from tensor to tensor, applied to each gradient first.
        momentum_masking: clear u, and not only v, where elements were sent.
        fp16_values: send values as float16, saturating. The rounding is not remembered.
        int32_indices: send indices as int32, not int64.
        warmup_epochs: in epoch e below this, counted by `set_epoch`, r is at least c^(e+1).
        warmup_coeff: c, by default r^(1/(warmup_epochs+1)), or a list of each epoch's ratio.
    """

    elementwise = True
    static_options = ("ratio",)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        compress_ratio: float = 0.001,
        gradient_clipping: Callable[[Tensor], Tensor] | None = None,
        momentum_masking: bool = True,
        fp16_values: bool = False,
        int32_indices: bool = False,
        warmup_epochs: int = -1,
        warmup_coeff: float | Sequence[float] | None = None,
        **common: Unpack[Common],
    ) -> None:
        check_clipping(gradient_clipping)
        self._gradient_clipping = gradient_clipping  # a function, so it is not saved
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "compress_ratio": compress_ratio,
            "momentum_masking": momentum_masking,
            "fp16_values": fp16_values,
            "int32_indices": int32_indices,
            "warmup_epochs": warmup_epochs,
            "warmup_coeff": warmup_coeff,
            "epoch": 0,
        }
        super().__init__(params, defaults, **common)

    def set_epoch(self, epoch: int) -> None:
        """Pick the stage of the warm-up. Each ratio is one graph."""
        require_integer("epoch", epoch, at_least=0)
        for group in (self.defaults, *self.param_groups):
            group["epoch"] = int(epoch)

    def check_options(self, group: ParamGroup) -> None:
        check_momentum_options(group)
        require_number("compress_ratio", group["compress_ratio"], above=0, below=math.inf)
        require_integer("warmup_epochs", group["warmup_epochs"])
        coefficients, epochs = group["warmup_coeff"], group["warmup_epochs"]
        if not isinstance(coefficients, list | tuple):
            coefficients = [] if coefficients is None else [coefficients]
        elif len(coefficients) < epochs:
            raise ValueError(f"warmup_coeff needs a ratio for each of {epochs} epochs.")
        for coefficient in coefficients:
            require_number("warmup_coeff", coefficient, above=0, at_most=1)

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        if group["int32_indices"] and param.numel() > 2**31:
            raise ValueError(f"int32_indices cannot index {param.numel()} elements. Turn it off.")
        yield Slot("momentum", per_rank=param.ndim >= 2)
        if param.ndim >= 2:
            yield Slot("velocity", per_rank=True)
        if group["momentum"] != 0 and group["weight_decay"] != 0:
            yield Slot("momentum_buffer")

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        phase = ("compress_ratio", "warmup_epochs", "warmup_coeff", "epoch")
        rest = {k: v for k, v in super().hyperparameters(group).items() if k not in phase}
        return rest | {"ratio": _ratio(group)}

    def rule_for(self, param: Tensor, group: ParamGroup) -> Rule:
        compressed = param.ndim >= 2 and _ratio(group) < 1
        return super().rule_for(param, group) if compressed else Rule(_dense_rule, elementwise=True)

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        changed: dict[str, Tensor] = {}
        if options.uses("weight_decay"):  # `grad` has had its momentum, but the decay has not
            decay, changed = with_momentum(weight * options.weight_decay, state, options)
            grad = grad + decay
        return torch.addcmul(weight, grad, options.lr, value=-1), changed

    def gradient_exchange(self, step: ParamSetStep) -> Exchange:
        if step.rule.function is not _dense_rule:
            counts = [math.ceil(step.options.ratio * param.numel()) for param in step.params]
            values, indices = yield self._largest_elements(step, counts)
            stays = step.rule.function is DGCSGD.rule and not step.options.uses("weight_decay")
            return SparseGrads(values, indices, counts, step.backend.world_size, rest_stays=stays)
        (mean,) = yield [Message(_rounded(join(step.gradients()), step.options), mean=True)]
        means = split_like(mean, step.params)
        return means if self._gradient_clipping is None else [*map(self._gradient_clipping, means)]

    def makes_dense_updates(self, group: ParamGroup) -> bool:
        backend = self.step_config.backend
        few = backend.capabilities.eager and 2 * _ratio(group) * backend.world_size * FEW <= 1
        return not few or self._gradient_clipping is not None

    def _largest_elements(self, step: ParamSetStep, counts: list[int]) -> list[Message]:
        options, eager = step.options, step.backend.capabilities.eager
        clip = self._gradient_clipping
        clipped = None if clip is None else [clip(grad.clone()) for grad in step.gradients()]
        step.run(Rule(_accumulate, elementwise=True), clipped)
        indices = top_k([state["velocity"] for state in step.states], counts, eager, step.fused)
        cleared = ("velocity", "momentum") if options.momentum_masking else ("velocity",)
        values = [
            take([state[name] for name in cleared], chosen, step.proceed, eager)
            for state, chosen in zip(step.states, indices, strict=True)
        ]
        index_dtype = torch.int32 if options.int32_indices else torch.int64
        return [Message(_rounded(join(values), options)), Message(join(indices).to(index_dtype))]


def _accumulate(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
    u, direction = correct_momentum(grad, state["momentum"], options.momentum, options.nesterov)
    return None, {"momentum": u, "velocity": state["velocity"] + direction}


def _dense_rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
    u, direction = correct_momentum(grad, state["momentum"], options.momentum, options.nesterov)
    new_weight, changed = DGCSGD.rule(weight, direction, state, options)
    return new_weight, changed | {"momentum": u}


def _rounded(values: Tensor, options: Options) -> Tensor:
    return values.clamp(-_FP16_MAX, _FP16_MAX).half() if options.fp16_values else values


def _ratio(group: ParamGroup) -> float:
    ratio = float(min(group["compress_ratio"], 1 / group["compress_ratio"]))
    epoch, epochs, coefficient = group["epoch"], group["warmup_epochs"], group["warmup_coeff"]
    if epoch >= epochs:
        return ratio
    if isinstance(coefficient, list | tuple):
        return float(coefficient[epoch])
    return float(max((coefficient or ratio ** (1 / (epochs + 1))) ** (epoch + 1), ratio))
