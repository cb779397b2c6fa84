"""Sparsified SGD with memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep._errors import SetupError
from samestep.distributed.buckets import join
from samestep.engine.config import Common
from samestep.engine.gradients.dense import is_sparse
from samestep.engine.gradients.exchange import Exchange, Message
from samestep.engine.lifecycle import Params
from samestep.engine.optimizer import Optimizer
from samestep.engine.rules.decision import StepDecision
from samestep.engine.rules.hyperparameters import HostOptions, OptionUploader
from samestep.engine.rules.param_sets import ParamSet, ParamSetStep, SetInputs
from samestep.engine.rules.rule import Options, Rule, State, Update, exact_weight
from samestep.engine.rules.schedules import ParamGroup, Schedule
from samestep.engine.rules.sparse_grads import SparseGrads
from samestep.engine.validation import require_choice, require_integer, require_non_negative
from samestep.optimizers.compression.elements import take
from samestep.optimizers.compression.sampling import ElementSampler, draw
from samestep.optimizers.compression.top_k import top_k
from samestep.optimizers.sgd import with_decay
from samestep.state.slots import MASK, Slot, working_dtype

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SparsifiedSGD(Optimizer):
    """Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory" (2018).

        m ← m + lr·(g + λw)                    on each rank
        w ← w − the mean over ranks of m[I]    and then m[I] ← 0

    Args:
        sparse_grad_size: how many elements of each parameter a rank sends.
        selection: I is a random "block", "random" elements, or m's "topk".
        average_world: False adds the ranks' elements up.
        seed: with the step, the rank and the parameter's index, it fixes every draw.
    """

    elementwise = True
    static_options = ("sparse_grad_size", "seed")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | Schedule,
        weight_decay: float = 0.0,
        sparse_grad_size: int = 10,
        selection: str = "block",
        average_world: bool = True,
        seed: int = 0,
        **common: Unpack[Common],
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "sparse_grad_size": sparse_grad_size,
            "selection": selection,
            "average_world": average_world,
            "seed": seed,
        }
        super().__init__(params, defaults, **common)

    def check_options(self, group: ParamGroup) -> None:
        require_non_negative(group, "weight_decay")
        require_integer("sparse_grad_size", group["sparse_grad_size"], at_least=1)
        require_choice("selection", group["selection"], ("block", "random", "topk"))
        require_integer("seed", group["seed"])

    def slots(self, param: Tensor, group: ParamGroup) -> Iterator[Slot]:
        yield Slot("memory", per_rank=True)
        yield Slot("estimated_w", initial="weight")

    def preinitialize(self) -> None:
        super().preinitialize()
        self._numbers: dict[Tensor, int] = {}

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        return super().hyperparameters(group) | {"rank": self.step_config.backend.rank}

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        return weight - grad, {}  # lr was applied as the gradient entered the memory

    @torch.no_grad()
    def sparsify_gradients(self, param: Tensor, lr: float | Tensor) -> tuple[Tensor, Tensor]:
        """For an exchange of your own: remember `param`'s gradient, and take out what to send.

        Returns distinct row-major indices and their values, which are zero where they only pad
        a short block. It counts as a step of `param`, so the next call draws anew.
        """
        group = next((g for g in self.param_groups if any(param is p for p in g["params"])), None)
        if group is None or param not in self.state_store:
            raise ValueError("The parameter to sparsify does not belong to the optimizer.")
        if is_sparse(param.grad) or param.grad is None:
            raise RuntimeError("sparsify_gradients needs a dense gradient. Call backward() first.")
        backend, always = self.step_config.backend, StepDecision()
        host = HostOptions.split(self.hyperparameters(group | {"lr": lr}), self.static_options)
        options = OptionUploader(backend, working_dtype(param.dtype)).upload(host)
        alone = ParamSet([param], [self.state[param]], frozenset({"memory"}))
        inputs = SetInputs(alone, self.rule_for(param, group), options, [param.grad], alone.states)
        (values,), (indices,), _ = self._select(ParamSetStep(inputs, always, backend))
        alone.count(inputs.grads, always)
        return indices, values

    @torch.no_grad()
    def update_estimated_weights(self, t: int | Tensor, k: int) -> None:
        """Fold the weights into their average, in which iterate t = 0, 1, ... weighs (t + n/k)²."""
        backend = self.step_config.backend
        require_integer("k", k, at_least=1)
        if not isinstance(t, Tensor):
            require_integer("t", t, at_least=0)
            if backend.trace_id() is not None:
                raise SetupError(
                    f"{backend.name} traces a step only once, so `t` must be a tensor."
                )
        with backend.graph():
            for param in self.state_store.slots:
                state = self.state[param]
                average, a = state["estimated_w"], param.numel() / k
                count = t if isinstance(t, Tensor) else backend.scalars([t], average.dtype)[0]
                count = count.to(average)
                total = (count + 1) * (6 * a * a + 6 * a * count + 2 * count * count + count) / 6
                share = (count + a) * (count + a) / total
                average.copy_((1 - share) * average + share * exact_weight(param, state))

    def get_estimated_weights(self) -> list[Tensor]:
        """The averages, in the order of the parameters."""
        return [self.state[param]["estimated_w"] for param in self.state_store.slots]

    def gradient_exchange(self, step: ParamSetStep) -> Exchange:
        values, indices, starts = self._select(step)
        rows, received = yield [Message(join(values)), Message(join(starts or indices))]
        options, params = step.options, step.params
        sizes = [min(options.sparse_grad_size, param.numel()) for param in params]
        if options.selection == "block":
            blocks = zip(params, step.states, sizes, received.split(1, dim=1), strict=True)
            chosen = [ElementSampler(p, s.get(MASK.name), k).block(at) for p, s, k, at in blocks]
            received = torch.cat([block.indices for block in chosen], dim=1)
        divisor = step.backend.world_size if options.average_world else 1
        stays = step.rule.function is SparsifiedSGD.rule
        return SparseGrads(rows, received, sizes, divisor, stays)

    def _select(self, step: ParamSetStep) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Each parameter's values and indices, and the start of each block."""
        options, eager = step.options, step.backend.capabilities.eager
        step.run(Rule(_remember, elementwise=True))
        params, states = step.params, step.states
        sizes = [min(options.sparse_grad_size, param.numel()) for param in params]
        if options.selection == "topk":
            memories = [state["memory"] for state in states]
            largest = top_k(memories, sizes, eager, step.fused)
            pairs = zip(memories, largest, strict=True)
            return [take([m], chosen, step.proceed, eager) for m, chosen in pairs], largest, []
        all_params = (param for group in self.param_groups for param in group["params"])
        self._numbers = self._numbers or {p: number for number, p in enumerate(all_params)}
        steps, numbers = [s["step"] for s in states], [self._numbers[p] for p in params]
        count = 1 if options.selection == "block" else max(sizes) + 1
        draws = draw(options.seed, options.rank, steps, numbers, count)

        values, indices, starts = [], [], []
        for index, (param, state, k) in enumerate(zip(params, states, sizes, strict=True)):
            sampler = ElementSampler(param, state.get(MASK.name), k)
            if options.selection == "block":
                starts.append(sampler.block_start(draws[index]))
                chosen, real = sampler.block(starts[-1])
            else:
                chosen, real = sampler.scattered(draws[index])
            clear = real if step.proceed is None else real & step.proceed
            taken = take([state["memory"]], chosen, clear, eager)
            indices.append(chosen)
            values.append(torch.where(real, taken, torch.zeros_like(taken)))
        return values, indices, starts


def _remember(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
    grad = with_decay(grad, weight, options)
    return None, {"memory": torch.addcmul(state["memory"], grad, options.lr)}
