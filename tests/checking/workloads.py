"""Factories for `samestep compare`."""

import os
import signal

import torch
from torch import nn

import samestep as ss
from tests.loops import wave


def squared_error(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def sgd(model, backend):
    return ss.SGD(model.named_parameters(), lr=0.1, momentum=0.9, backend=backend)


def unseeded(make_optimizer=sgd, model=nn.Linear):
    """Weights and data that differ in every process."""
    torch.seed()
    data = [{"x": torch.randn(4, 3), "y": torch.randn(4, 2)} for _ in range(3)]
    return model(3, 2), make_optimizer, data, squared_error


def drifting():
    """Except on the reference, the bias's rate is doubled from the third step on."""

    def make_optimizer(model, backend):
        late = ss.schedules.step_decay(0.1, [2], 1.0 if backend.name == "cpu" else 2.0)
        groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": late}]
        return ss.SGD(groups, lr=0.1, momentum=0.9, backend=backend)

    return unseeded(make_optimizer)


class Unportable(nn.Linear):
    def forward(self, x):
        if x.sum() > 0:
            x = x + 0
        return super().forward(x)


def unportable():
    return unseeded(model=Unportable)


def crashing_on_strict():
    def make_optimizer(model, backend):
        if backend.name == "strict":
            os.kill(os.getpid(), signal.SIGKILL)
        return sgd(model, backend)

    return unseeded(make_optimizer)


def backwards():
    return unseeded()[::-1]


def under_strict():
    return torch.compiler.is_compiling()


class Mended(nn.Linear):
    """It needs a mend, and has a buffer that no state dict holds."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.unsaved += under_strict()
        return super().forward(x + torch.full((), 1, dtype=x.dtype, device=x.device))


def mended():
    return unseeded(model=Mended)


def diverging():
    return unseeded(lambda model, backend: ss.SGD(model.parameters(), lr=1e30, backend=backend))


def by_the_clock():
    *parts, _ = unseeded()
    return *parts, lambda model, batch: squared_error(model, batch) * (1 + os.getpid() % 1000 / 10)


def waves():
    """The same on every machine and version of torch."""
    model = nn.Linear(30, 6)
    for param in model.parameters():
        param.data.copy_(wave(*param.shape) / 8)
    return model, sgd, [{"x": wave(4, 30, phase=n), "y": wave(4, 6)} for n in (1, 2)], squared_error
