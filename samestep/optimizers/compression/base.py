"""The order of a step for optimizers that own their exchange: encode, send, decode, apply."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from samestep.engine.averaging import SPARSE_GRADIENT, presence
from samestep.engine.optimizer import Optimizer
from samestep.engine.plan import Job
from samestep.engine.rules import StepDecision
from samestep.engine.torch_internals import ids_under_ddp, in_process_group
from samestep.optimizers.compression.exchange import Canvas, Message, exchange


class CompressingOptimizer(Optimizer):
    """Its `rule` gets, in place of a gradient, what `_decode` makes of all ranks' messages.

    No rank ever holds the averaged gradient, so `max_grad_norm` clips each rank's own.
    """

    _compresses = True

    def preinitialize(self) -> None:
        super().preinitialize()
        self._canvas = Canvas(reuse=self._backend.capabilities.eager)

    @property
    def _sends_messages(self) -> bool:
        return self._compresses

    def _cohort_entries(self) -> int:
        # A cohort is decoded at once, so this bounds the extra memory.
        return 1 << 21 if self._sends_messages else super()._cohort_entries()

    def _encode(self, job: Job, gate: StepDecision) -> list[Message]:
        """Take in this rank's gradients, and say what to send."""
        raise NotImplementedError

    def _decode(self, job: Job, replies: list[Tensor]) -> list[Tensor]:
        """A dense tensor for each of the job's active parameters."""
        raise NotImplementedError

    def _decide(self, jobs: list[Job]) -> StepDecision:
        if not self._compresses:
            return super()._decide(jobs)
        backend = self._backend
        if backend.world_size > 1 and backend.capabilities.eager:
            self._agree_on_gradients(jobs)
        decision = super()._decide(jobs)
        if not self._has_stepped:
            self._warn_if_already_averaged()
        if decision.proceed is None or backend.world_size == 1:
            return decision
        overflows = backend.all_reduce((~decision.proceed).float(), name="overflow check")
        return decision._replace(proceed=overflows == 0)

    def _apply(self, jobs: list[Job], decision: StepDecision) -> None:
        if not self._sends_messages:
            super()._apply(jobs, decision)
            return
        sent = [self._encode(job, decision.to(job.device)) for job in jobs]
        name = f"{type(self).__name__} payloads"
        replies = iter(exchange(self._backend, list(itertools.chain(*sent)), name))
        for job, messages in zip(jobs, sent, strict=True):
            updates = self._decode(job, [next(replies) for _ in messages])
            already_scaled = StepDecision(proceed=decision.proceed).to(job.device)
            job.cohort.apply(job.rule, job.spread(updates), job.options, already_scaled)
            del updates  # before the next cohort's are made

    def _agree_on_gradients(self, jobs: list[Job]) -> None:
        """Give this rank zeros for the gradients that only other ranks have."""
        backend = self._backend
        places = [(job, place) for job in jobs for place in range(len(job.grads))]
        flags = [presence(job.grads[place]) for job, place in places]
        lacking = any(
            flag != 1 and job.cohort.params[place].requires_grad
            for flag, (job, place) in zip(flags, places, strict=True)
        )
        # On a GPU a read would stall the host, so the usual case does without.
        reading = lacking or backend.device.type == "cpu"
        mine = (
            backend.tensor(flags) if reading else torch.stack(backend.scalars(flags, torch.float32))
        )
        totals = backend.all_reduce(mine, name="which gradients exist")
        for total, (job, place) in zip(totals.tolist() if reading else flags, places, strict=True):
            if math.isnan(total):
                raise RuntimeError(SPARSE_GRADIENT)
            if total and job.grads[place] is None:
                job.grads[place] = torch.zeros_like(job.cohort.params[place])

    def _warn_if_already_averaged(self) -> None:
        if self._communicates:
            averaged = not ids_under_ddp().isdisjoint(map(id, self._slots))
        else:
            averaged = in_process_group()
        if averaged:
            warnings.warn(
                f"{type(self).__name__} saves nothing here: the ranks' gradients are averaged in "
                "full before it sees them, as under DDP, Trainer, Lightning or Accelerate. Leave "
                "the model unwrapped, and pass `backend=`.",
                stacklevel=2,
            )


def offsets(tensors: Sequence[Tensor]) -> Iterator[int]:
    """Where each of `tensors` starts once they are joined."""
    return itertools.accumulate((tensor.numel() for tensor in tensors[:-1]), initial=0)


def take(memory: Tensor, indices: Tensor, clear: Tensor | None, eager: bool) -> Tensor:
    """Return entries of `memory` by row-major index, and zero them wherever `clear` allows."""
    flat = memory.ravel()
    values = flat.gather(0, indices)  # XLA aborts on index_select of what topk returned
    zeros = torch.zeros_like(values)
    left = zeros if clear is None else torch.where(clear, zeros, values)
    if eager and memory.is_contiguous():
        flat.scatter_(0, indices, left)
    else:
        memory.copy_(flat.scatter(0, indices, left).view(memory.shape))
    return values
