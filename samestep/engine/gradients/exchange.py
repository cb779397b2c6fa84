"""Runs an optimizer's own exchange, in which ranks send something other than their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.distributed.buckets import send
from samestep.distributed.collectives import Group, Pending
from samestep.engine.config import StepConfig, reads_without_sync
from samestep.engine.gradients.ddp import claimed_by_ddp
from samestep.engine.gradients.dense import SPARSE_GRADIENT, presence
from samestep.engine.rules.decision import StepDecision
from samestep.engine.rules.param_sets import ParamSetStep, SetInputs
from samestep.engine.rules.sparse_grads import SparseGrads
from samestep.state.slots import working_dtype
from samestep.utils.callers import warn
from samestep.utils.torch_internals import in_process_group


@dataclass(frozen=True)
class Message:
    """A tensor of the same shape and dtype on every rank.

    Its reply is all ranks' payloads, stacked in rank order, or with `mean` their mean in
    working precision.
    """

    payload: Tensor
    mean: bool = False


#: Yields each round's messages, receives their replies, and returns the parameters' gradients.
Exchange = Generator[Sequence[Message], list[Tensor], Sequence[Tensor] | SparseGrads]


def run_exchanges(
    exchange: Callable[[ParamSetStep], Exchange], sets: Sequence[ParamSetStep], name: str
) -> None:
    """Take all sets through their rounds together, and run each one's rule as it finishes."""
    running: list[tuple[ParamSetStep, Exchange, Any]] = [(s, exchange(s), None) for s in sets]
    if not all(isinstance(rounds, Generator) for _, rounds, _ in running):
        raise TypeError(f"{name}.gradient_exchange must be a generator, which yields messages.")
    for number in count(1):
        waiting = []
        for step, rounds, replies in running:
            if (messages := _resume(step, rounds, replies, name)) is not None:
                waiting.append((step, rounds, messages))
        if not waiting:
            return
        everything = list(chain.from_iterable(messages for _, _, messages in waiting))
        arrived = iter(_deliver(sets[0].backend, everything, f"{name} payloads, round {number}"))
        running = [(s, rounds, list(islice(arrived, len(sent)))) for s, rounds, sent in waiting]


def _resume(step: ParamSetStep, rounds: Exchange, replies: Any, name: str) -> list[Message] | None:
    """The next round's messages. If there is none, apply the updates before others are made."""
    try:
        messages = rounds.send(replies)
    except StopIteration as done:
        if done.value is None:
            raise TypeError(f"{name}.gradient_exchange must return the updates.") from None
        updates = done.value if isinstance(done.value, SparseGrads) else list(done.value)
    else:
        if isinstance(messages, Sequence) and all(isinstance(m, Message) for m in messages):
            return list(messages)
        raise TypeError(f"{name}.gradient_exchange must yield a list of Message.")
    step.run(step.rule, updates)
    return None


def _deliver(group: Group, messages: Sequence[Message], name: str) -> list[Tensor]:
    """The reply to each of `messages`."""
    ranks, payloads = group.world_size, [message.payload for message in messages]
    # A sum must travel as float32, so on up to four ranks it is cheaper to gather float16.
    summed = [m.mean and not (m.payload.dtype == torch.float16 and ranks <= 4) for m in messages]

    def start(flat: Tensor, is_summed: bool, label: str) -> Pending:
        if is_summed:
            return group.all_reduce_async(flat.to(working_dtype(flat.dtype)), "mean", name=label)
        return group.all_gather_async(flat, name=label)

    replies = zip(messages, summed, send(payloads, start, name, summed), strict=True)
    return [
        reply.to(working_dtype(reply.dtype)).sum(dim=0) / ranks if m.mean and not is_mean else reply
        for m, is_mean, reply in replies
    ]


def agree_on_gradients(backend: Backend, work: Sequence[SetInputs]) -> None:
    """Give this rank zeros for the gradients that only other ranks have."""
    members = [(inputs, index) for inputs in work for index in range(len(inputs.grads))]
    flags = [presence(inputs.grads[index]) for inputs, index in members]
    lacking = any(
        flag != 1 and inputs.members.params[index].requires_grad
        for flag, (inputs, index) in zip(flags, members, strict=True)
    )
    reading = lacking or reads_without_sync(backend)
    local = backend.tensor(flags) if reading else torch.stack(backend.scalars(flags, torch.float32))
    totals = backend.all_reduce(local, name="which gradients exist")
    counts = totals.cpu().tolist() if reading else flags
    for total, (inputs, index) in zip(counts, members, strict=True):
        if math.isnan(total):
            raise RuntimeError(SPARSE_GRADIENT)
        if total and inputs.grads[index] is None:
            inputs.grads[index] = torch.zeros_like(inputs.members.params[index])


def agree_on_skipping(backend: Backend, decision: StepDecision) -> StepDecision:
    """Skip the step if any rank would, since none has seen the others' gradients."""
    if decision.proceed is None:
        return decision
    overflows = backend.all_reduce((~decision.proceed).float(), name="overflow check")
    return StepDecision(decision.grad_scale, overflows == 0)


def warn_if_already_averaged(config: StepConfig, params: Iterable[Tensor], name: str) -> None:
    if config.communicates:
        averaged = not claimed_by_ddp().isdisjoint(map(id, params))
    else:
        averaged = in_process_group()
    if averaged:
        warn(
            f"{name} saves nothing here: the ranks' gradients are averaged in full before it sees "
            "them, as under DDP, Trainer, Lightning or Accelerate. Leave the model unwrapped, and "
            "pass `backend=`."
        )
