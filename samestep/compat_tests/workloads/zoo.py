"""A small model of each kind, written as model libraries write them. Each returns its own loss."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samestep.backends.base import Backend
from samestep.compat_tests.workloads.allowances import model_tolerance
from samestep.compat_tests.workloads.job import Job
from samestep.optimizers.sgd import SGD

WIDTH, LENGTH, WORDS, ROWS = 8, 6, 11, 3
IGNORED = -100
_LR = 0.1

Batch = dict[str, Tensor]


def batches(steps: int) -> list[Batch]:
    """Padded text, pictures and sounds, with their labels."""
    rng = torch.Generator().manual_seed(0)
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [4], [3]])).long()
    return [
        {
            "tokens": (tokens := torch.randint(WORDS, (ROWS, LENGTH), generator=rng)),
            "mask": mask,
            "tags": tokens.masked_fill(mask == 0, IGNORED),
            "picture": torch.randn(ROWS, WIDTH, 4, 4, generator=rng),
            "sound": torch.randn(ROWS, 1, 20, generator=rng),
            "label": torch.randint(WORDS, (ROWS,), generator=rng),
        }
        for _ in range(steps)
    ]


class _Text(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)

    def loss(self, x: Tensor, tags: Tensor) -> Tensor:
        return F.cross_entropy(self.head(x).flatten(0, 1), tags.flatten())


class Decoder(_Text):
    """Rotary positions, a cache, a mask with a shortcut, checkpointing and shifted labels."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, batch: Batch) -> Tensor:
        x, present = self.embed(batch["tokens"]), batch["mask"].bool()
        positions = torch.arange(LENGTH, device=x.device)
        allowed = (positions[:, None] >= positions)[None, None]
        if torch.compiler.is_compiling() or not present.all():
            allowed = allowed * present[:, None, None]
        with torch.autocast(x.device.type, enabled=False):
            angles = positions.float()[:, None] / 2
        x = x + checkpoint(self.attend, x, angles, allowed, use_reentrant=False)
        return self.loss(x, F.pad(batch["tags"], (0, 1), value=IGNORED)[:, 1:])

    def attend(self, x: Tensor, angles: Tensor, allowed: Tensor) -> Tensor:
        def rotated(part: Tensor) -> Tensor:
            first, second = part.chunk(2, -1)
            return part * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        query, key, value = self.project(x)[:, None].chunk(3, -1)
        value = torch.cat([torch.tensor([], dtype=value.dtype, device=x.device), value], -2)
        query, key = rotated(query).to(value.dtype), rotated(key).to(value.dtype)
        return F.scaled_dot_product_attention(query, key, value, allowed)[:, 0]


class Encoder(_Text):
    """torch's own transformer, with both kinds of mask."""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, batch: Batch) -> Tensor:
        positions = torch.arange(LENGTH, device=batch["mask"].device)
        too_far = positions > positions[:, None] + 2
        x = self.encoder(self.embed(batch["tokens"]), too_far, batch["mask"] == 0)
        return self.loss(x, batch["tags"])


class Recurrent(_Text):
    """A tagger that reads both ways."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.lstm(self.embed(batch["tokens"][:, :3]))[0], batch["tags"][:, :3])


class Convolutional(nn.Module):
    """A residual block with a depthwise convolution, and running statistics."""

    def __init__(self) -> None:
        super().__init__()
        self.block = nn.Sequential(
            nn.Conv2d(WIDTH, WIDTH, 2, padding=1, groups=WIDTH),
            nn.BatchNorm2d(WIDTH),
            nn.ELU(),
            nn.Conv2d(WIDTH, WIDTH, 2),
        )
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, WORDS))

    def forward(self, batch: Batch) -> Tensor:
        x = batch["picture"]
        return F.cross_entropy(self.head(x + self.block(x)), batch["label"])


class Windowed(nn.Module):
    """Attention inside shifted windows, with a bias for each distance."""

    distances: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.project, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)
        self.bias = nn.Parameter(torch.randn(4))
        self.register_buffer("distances", (torch.arange(4)[:, None] - torch.arange(4)).abs())

    def forward(self, batch: Batch) -> Tensor:
        x = self.project(batch["picture"].movedim(1, -1)).roll((-1, -1), (1, 2))
        x = x.unfold(1, 2, 2).unfold(2, 2, 2).reshape(-1, WIDTH, 4).mT
        x = (x @ x.mT + self.bias[self.distances]).softmax(-1) @ x
        pooled = F.adaptive_avg_pool1d(x.reshape(ROWS, -1, WIDTH).mT, 1)
        return F.cross_entropy(self.head(pooled.flatten(1)), batch["label"])


class Audio(nn.Module):
    """Strided and grouped convolutions over a waveform."""

    def __init__(self) -> None:
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1d(1, WIDTH, 4, stride=2, padding=1, padding_mode="reflect"),
            nn.GroupNorm(2, WIDTH),
            nn.GELU(),
            nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=2),
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.head(self.front(batch["sound"]).mean(-1)), batch["label"])


ZOO: dict[str, type[nn.Module]] = {
    cls.__name__.lower(): cls
    for cls in (Convolutional, Decoder, Encoder, Recurrent, Windowed, Audio)
}


def in_plain_torch(model: nn.Module, data: list[Any]) -> dict[str, Tensor]:
    """The losses of a copy of `model`, and its weights and buffers at the end."""
    model, found = copy.deepcopy(model), {}
    for number, batch in enumerate(data, 1):
        loss = model(batch)
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                if weight.grad is not None:
                    weight.sub_(_LR * weight.grad)
        model.zero_grad()
        found[f"loss {number}"] = loss.detach()
    return found | model.state_dict()


def on_backend(
    backend: Backend, model: nn.Module, data: list[Any], **common: Any
) -> dict[str, Tensor]:
    """The same from `backend`, where every rank has every batch. Empty if it gives no numbers."""
    job = Job(
        backend,
        model,
        lambda model, backend: SGD(model.named_parameters(), _LR, backend=backend, **common),
        lambda model, batch: model(batch),
    )
    found: dict[str, Tensor] = {}

    def keep(loss: Tensor) -> None:
        found[f"loss {len(found) + 1}"] = loss.detach().clone()

    job.run(data, sharded=True, after_each=lambda batch, loss: backend.on_host(keep, loss))
    if not backend.capabilities.numbers:
        return {}
    return found | {name: backend.to_host(value) for name, value in model.state_dict().items()}


def not_carried(model: nn.Module, changed: set[str], carried: frozenset[str]) -> list[str]:
    """Those of `changed` that a lowering does not hand on, under any of a tied weight's names."""
    tensors = model.state_dict(keep_vars=True)
    kept = {id(tensor) for name, tensor in tensors.items() if f"model.{name}" in carried}
    return sorted(name for name in changed if id(tensors[name]) not in kept)


def faults(
    backend: Backend, model: nn.Module, data: list[Any], expected: dict[str, Tensor], **common: Any
) -> list[str]:
    """How training `model` on `backend` departs from `expected`, by more than its tolerance."""
    start = copy.deepcopy(model.state_dict())
    found = on_backend(backend, model, data, **common)
    if backend.capabilities.numbers:
        gap = model_tolerance(backend.name)
        return [
            f"{name} differs"
            for name, value in expected.items()
            if name not in found or not torch.allclose(found[name].to(value.dtype), value, gap, gap)
        ]
    lowering = backend.inspector and backend.inspector.lowering
    if not lowering:
        return ["nothing was lowered"]
    changed = {name for name, value in start.items() if not torch.equal(value, expected[name])}
    lost = [f"{name} is not carried" for name in not_carried(model, changed, lowering.carried)]
    return lost + ["the step captured a host tensor"] * bool(lowering.frozen)
