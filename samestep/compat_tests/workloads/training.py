"""Trains the digits net: the job that `samestep train` runs on each rank."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.backends.inspector import Inspector, inspector_of
from samestep.compat_tests.workloads import digits
from samestep.compat_tests.workloads.recipes import DEFAULT_STEPS, recipe
from samestep.engine.checkpoints.save_load import load, save
from samestep.state.errors import CheckpointError
from samestep.state.reading import Checkpoint

_KEPT = ("optimizer", "seed", "batch_size")  # the settings that a resumed run cannot change


@dataclass(frozen=True)
class Settings:
    """What to train with. Every backend and number of ranks gives the same losses for it.

    Attributes:
        steps: how many to take now, after any that `resume` has taken.
        save: where to write a checkpoint after the last step.
        resume: a checkpoint to continue from.
    """

    optimizer: str = "sgd"
    steps: int = DEFAULT_STEPS
    seed: int = 0
    batch_size: int = digits.BATCH_SIZE
    save: Path | None = None
    resume: Path | None = None


@dataclass
class Report:
    """What ran, and what came of it. A backend that only lowers gives no losses or accuracy."""

    backend: str
    device: str
    evidence: str
    ranks: int
    optimizer: str
    first_step: int  # how many steps came before these losses
    losses: list[float]  # the mean over each global batch
    accuracy: float | None
    seconds: float
    bytes_sent: int  # by this rank, in the optimizer's exchanges
    carried: list[str] | None  # the state that a lowered step hands on to the next


def saved_settings(path: Path) -> Settings:
    """What the run that saved `path` trained with. `steps` counts all that it has taken."""
    checkpoint, defaults = Checkpoint(path), Settings()
    saved = checkpoint.read({"digits"} & checkpoint.manifest.parts.keys()).get("digits")
    state = saved.state if saved and isinstance(saved.state, dict) else {}
    if any(type(state.get(key)) is not type(getattr(defaults, key)) for key in (*_KEPT, "steps")):
        raise CheckpointError(f"{path} was not saved by `samestep train`, so it cannot resume it.")
    return Settings(**{key: state[key] for key in (*_KEPT, "steps")})


def steps_before(settings: Settings) -> int:
    """The steps taken by the run that `settings` resumes, which must have had the same ones."""
    if settings.resume is None:
        return 0
    saved = saved_settings(settings.resume)
    for key in _KEPT:
        if getattr(saved, key) != getattr(settings, key):
            raise CheckpointError(
                f"{settings.resume} was trained with --{key.replace('_', '-')} "
                f"{getattr(saved, key)}, not {getattr(settings, key)}. Leave that flag out."
            )
    return max(0, saved.steps)


def train(
    backend: Backend, settings: Settings, on_loss: Callable[[float], None] | None = None
) -> Report:
    """Train on this rank's share of each batch, then classify the held-out digits."""
    model = backend.prepare(digits.make_net(settings.seed))
    optimizers = recipe(settings.optimizer).build(model, backend)
    objects: dict[str, Any] = {"model": model, "optimizer": optimizers[-1]}
    objects["preconditioner"] = optimizers[0] if len(optimizers) > 1 else None
    first_step = steps_before(settings)
    if settings.resume is not None:
        load(settings.resume, **objects)
    progress = {key: getattr(settings, key) for key in _KEPT}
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
    loader = partial(digits.training_batches, settings.seed, settings.batch_size, first_step)
    for done, (images, labels) in enumerate(backend.batches(loader, settings.steps), start=1):
        backend.on_host(record, train_step(images, labels))
        if settings.save is not None and done == settings.steps:  # a wafer needs it in the loop
            save(settings.save, **objects, digits=progress | {"steps": first_step + done})
    seconds = time.perf_counter() - start

    lowering = (inspector_of(backend) or Inspector()).lowering
    return Report(
        backend=backend.name,
        device=backend.device_name,
        evidence=backend.evidence,
        ranks=backend.world_size,
        optimizer=settings.optimizer,
        first_step=first_step,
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
