"""Trains the digits net: the job that `samestep train` runs on each rank."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.compat_tests import digits
from samestep.compat_tests.recipes import DEFAULT_STEPS, recipe


@dataclass(frozen=True)
class Settings:
    """What to train with. Every backend and number of ranks gives the same losses for it."""

    optimizer: str = "sgd"
    steps: int = DEFAULT_STEPS
    seed: int = 0
    batch_size: int = digits.BATCH_SIZE


@dataclass
class Report:
    """What ran, and what came of it. A backend that only lowers gives no losses or accuracy."""

    backend: str
    device: str
    evidence: str
    ranks: int
    optimizer: str
    losses: list[float]  # the mean over each global batch
    accuracy: float | None
    seconds: float
    bytes_sent: int  # by this rank, in the optimizer's exchanges
    carried: list[str] | None  # the state that a lowered step hands on to the next


def train(
    backend: Backend, settings: Settings, on_loss: Callable[[float], None] | None = None
) -> Report:
    """Train on this rank's share of each batch, then classify the held-out digits."""
    model = backend.prepare(digits.make_net(settings.seed))
    optimizers = recipe(settings.optimizer).build(model, backend)
    losses: list[float] = []
    exchanged = 0

    @backend.step
    def train_step(images: Tensor, labels: Tensor) -> Tensor:
        nonlocal exchanged
        before = backend.bytes_sent
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        optimizers[-1].zero_grad()
        exchanged += backend.bytes_sent - before
        return backend.all_reduce(loss, "mean", name="loss")

    def record(loss: Tensor) -> None:
        losses.append(loss.item())
        if on_loss is not None:
            on_loss(losses[-1])

    start = time.perf_counter()
    loader = partial(digits.training_batches, settings.seed, settings.batch_size)
    for images, labels in backend.batches(loader, steps=settings.steps):
        backend.on_host(record, train_step(images, labels))
    seconds = time.perf_counter() - start

    lowering = getattr(backend, "lowering", None)
    return Report(
        backend=backend.name,
        device=backend.device_name,
        evidence=backend.evidence,
        ranks=backend.world_size,
        optimizer=settings.optimizer,
        losses=losses,
        accuracy=_accuracy(backend, model) if backend.capabilities.numbers else None,
        seconds=seconds,
        bytes_sent=exchanged,
        carried=sorted(lowering.carried) if lowering else None,
    )


def _accuracy(backend: Backend, model: nn.Module) -> float:
    scores: list[float] = []

    @backend.step
    def classify(images: Tensor) -> Tensor:
        return model(images).detach()

    def score(logits: Tensor, labels: Tensor) -> None:
        scores.append((logits.argmax(dim=1) == labels).double().mean().item())

    model.eval()
    for images, labels in backend.batches(digits.held_out_batch, sharded=True):
        backend.on_host(score, classify(images), labels)
    return scores[0]
