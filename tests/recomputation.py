"""Checks of `torch.utils.checkpoint` that any backend must pass."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep as ss
from tests.loops import wave
from tests.support import assert_agree


class Checkpointed(nn.Module):
    """Its block needs mends on both vendors, and has running statistics."""

    def __init__(self, reentrant, dropout=0.0):
        super().__init__()
        self.first, self.reentrant, self.calls = nn.Linear(3, 4), reentrant, 0
        layers = nn.Dropout(dropout), nn.BatchNorm1d(4), nn.ELU(), nn.PReLU(), nn.Linear(4, 4)
        self.block = nn.Sequential(*layers)
        for phase, param in enumerate(self.parameters()):
            param.data.copy_(wave(*param.shape, phase=phase + 1))

    def counted(self, x):
        self.calls += 1
        return self.block(x).roll(1, 1)

    def forward(self, x):
        return checkpoint(self.counted, self.first(x), use_reentrant=self.reentrant).sin().mean()


def train(backend, model, marked=True):
    model = backend.prepare(model)
    optimizer = ss.SGD(model.parameters(), lr=0.1, backend=backend)

    def step(x):
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    step = backend.step(step) if marked else step
    for x in backend.batches(partial(list, [wave(6, 3)] * 3)):
        step(x)
    return model


def state_of(backend, model):
    return {name: backend.to_host(tensor) for name, tensor in model.state_dict().items()}


def check_against_torch(backend, reentrant, marked=True):
    plain = Checkpointed(reentrant)
    model = train(backend, copy.deepcopy(plain), marked)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(3):
        plain(wave(6, 3)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model.calls == plain.calls == 6
    assert_agree(state_of(backend, model), plain.state_dict())


def check_portable_masks(backend, reentrant):
    states = []
    for runner in (backend, ss.Backend()):
        runner.seed(1, portable=True)
        states.append(state_of(runner, train(runner, Checkpointed(reentrant, dropout=0.3))))
        runner.seed(0)
    assert_agree(*states)


def check_the_device_s_masks(backend, reentrant):
    """The gradient of dropout(x) * x is twice the dropped x, if the mask is the same again."""

    def twice(x):
        given = [x] * reentrant  # or else only its closure shows the device
        return checkpoint(lambda x=x: F.dropout(x) * x, *given, use_reentrant=reentrant)

    @backend.step
    def step(x):
        inputs = [x.clone().requires_grad_() for _ in range(2)]
        outputs = [twice(inputs[0]), checkpoint(twice, inputs[1], use_reentrant=reentrant)]
        sum(outputs).sum().backward()
        return [output.detach() for output in outputs], [tensor.grad for tensor in inputs]

    found = []
    for x in backend.batches(partial(list, [torch.ones(4, 16)] * 2)):
        backend.on_host(found.append, step(x))
    for outputs, gradients in found:
        assert_agree(gradients, [2 * output for output in outputs])
        assert not torch.equal(*outputs)
    assert not torch.equal(found[0][0][0], found[1][0][0])
