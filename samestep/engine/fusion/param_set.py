"""Chooses, for each parameter on an eager device, the quickest way to run its rule."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from samestep.distributed.buckets import into_buckets
from samestep.engine.decision import StepDecision
from samestep.engine.fusion.kernels import kernel_for
from samestep.engine.fusion.packing import Pack, Solo, move_together
from samestep.engine.fusion.tracing import Signature
from samestep.engine.hyperparameters import DeviceOptions
from samestep.engine.param_sets import Grads, ParamSet
from samestep.engine.rules import Rule, State, run_rule
from samestep.state.slots import STEP, working_dtype

# In entries, for a CPU and for an accelerator. A CPU wants its temporaries to stay in cache.
_SMALL = {True: 1 << 14, False: 1 << 18}  # copying so few costs less than a call
_SLICE = {True: 1 << 18, False: 1 << 24}  # the most that an eager rule sees at once


class FusedParamSet(ParamSet):
    """Gives `ParamSet`'s results with fewer calls, and fewer passes over memory.

    `fused` is True to compile or fail, None to compile if possible, and False not to.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        states: Sequence[State],
        sparse_names: frozenset[str],
        fused: bool | None,
    ) -> None:
        self.fused, self.on_cpu = fused, params[0].device.type == "cpu"
        self.steps = move_together([state[STEP.name] for state in states])
        self._tensors = [*params, *(tensor for state in states for tensor in state.values())]
        super().__init__(params, states, sparse_names)
        self.slot_names = tuple(name for name in sorted(states[0]) if name != STEP.name)
        self._like_weights = all(
            state[name].shape == param.shape
            for param, state in zip(params, states, strict=True)
            for name in self.slot_names
        )
        self._idle = set(range(len(params)))  # no gradient yet, so perhaps frozen
        self._joining: bool | None = None
        self._packs: list[Pack] = []
        self._solos: list[Solo] = []
        self._odd: list[int] = []

    def apply(
        self, rule: Rule, grads: Grads, options: DeviceOptions, decision: StepDecision
    ) -> None:
        if not (self._like_weights and (rule.elementwise or rule.any_shape)):
            if self.fused:
                name = getattr(rule.function, "__qualname__", "This rule")
                warnings.warn(f"{name} depends on shapes, so it runs unfused.", stacklevel=2)
            super().apply(rule, grads, options, decision)
            return
        woken = [place for place in self._idle if grads[place] is not None]
        if woken or self._joining != rule.elementwise:
            self._idle.difference_update(woken)
            self._lay_out(joining=rule.elementwise)

        # On a CPU the counts are free to read, and parameters with equal ones share their scalars.
        counts = self.steps.tolist() if self.on_cpu else range(len(grads))
        odd, all_in_step = self._odd, len(set(counts)) == 1
        for pack in self._packs:
            present = [grad for grad in map(grads.__getitem__, pack.places) if grad is not None]
            if len(present) < len(pack.places):
                odd = odd + pack.places
                continue
            in_step = all_in_step or len({counts[place] for place in pack.places}) == 1
            step = self.steps[pack.places[0]] if in_step else pack.per_entry(self.steps)
            self._run(rule, [pack.gather(present)], step, options, decision)
            pack.scatter()
        batches: dict[tuple[int, torch.dtype], tuple[int, list[list[Tensor]]]] = {}
        for solo in self._solos:
            if (grad := grads[solo.place]) is not None:
                batch = batches.setdefault((counts[solo.place], grad.dtype), (solo.place, []))
                batch[1].append(solo.gather(grad))
        for place, members in batches.values():
            self._run(rule, members, self.steps[place], options, decision)
        for place in odd:
            if (grad := grads[place]) is not None:
                param, state = self.params[place], self.states[place]
                run_rule(rule, param, grad, state, options.named, decision, self.sparse_names)

    def count(self, grads: Grads, decision: StepDecision) -> None:
        if [grad for grad in grads if grad is None]:
            super().count(grads, decision)
        else:
            decision.advance(self.steps)

    def _placement(self) -> list[object]:
        # It holds views of these tensors, which an assignment to `.data` would leave behind.
        # Those keep the old memory alive, so a cast shows as a new address.
        layouts = chain(map(Tensor.stride, self.params), map(Tensor.numel, self.params))
        return [*map(Tensor.data_ptr, self._tensors), *layouts]

    def _lay_out(self, joining: bool) -> None:
        self._joining, self._packs, self._solos, self._odd = joining, [], [], []
        small = []
        for place, (param, state) in enumerate(zip(self.params, self.states, strict=True)):
            if place in self._idle:
                continue
            if joining and param.numel() <= _SMALL[self.on_cpu] and param.is_contiguous():
                small.append(place)
            elif solo := Solo.of(place, param, [state[name] for name in self.slot_names]):
                self._solos.append(solo)
            else:
                self._odd.append(place)

        def size(place: int) -> int:
            return self.params[place].numel()

        runs = into_buckets(small, size, lambda place: None, _SLICE[self.on_cpu])
        lengths = [sum(map(size, places)) for places in runs]
        # Decoded gradients are wider than bf16 or fp16 weights, and must not be rounded to them.
        weights = self.params[0].new_empty(max(lengths, default=0))
        scratch = weights, torch.empty_like(weights, dtype=working_dtype(weights.dtype))
        for places, length in zip(runs, lengths, strict=True):
            if length > 1:
                self._packs.append(Pack(places, self.params, self.states, self.slot_names, scratch))
            else:
                self._odd += places
        self._known = self._placement()

    def _run(
        self,
        rule: Rule,
        members: list[list[Tensor]],
        step: Tensor,
        options: DeviceOptions,
        decision: StepDecision,
    ) -> None:
        """Apply `rule` to each member's flat weight, gradient and slots."""
        if self.fused is not False:
            scalars = [step, *options.scalars, *(part for part in decision if part is not None)]
            signature = Signature(
                rule,
                options.layout,
                self.sparse_names,
                step.device,
                self.slot_names,
                tuple(vector.dtype for vector in members[0]),
                tuple((scalar.dtype, scalar.ndim) for scalar in scalars),
                (decision.grad_scale is not None, decision.proceed is not None),
            )
            if kernel := kernel_for(signature, required=self.fused is True):
                kernel(members, scalars)
                return
        limit = _SLICE[self.on_cpu]
        for vectors in members:
            whole = not rule.elementwise or step.ndim > 0 or len(vectors[0]) <= limit
            slices = [vectors] if whole else zip(*(v.split(limit) for v in vectors), strict=True)
            for weight, grad, *slots in slices:
                state = dict(zip(self.slot_names, slots, strict=True), step=step)
                run_rule(rule, weight, grad, state, options.named, decision, self.sparse_names)
