"""Loops that a wafer would get wrong, and their sound neighbours, for strict and for Cerebras."""

import itertools
from collections import deque
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader

import samestep as ss

LOADER = partial(list, [torch.ones(2, 3)] * 3)


def train(
    backend, extra=lambda model: lambda: None, *, every=1, inside=None, call=None, loader=LOADER
):
    """`extra(model)` gives what the step does last, and `inside(model)` what the loop does."""
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.register_buffer("average", torch.zeros(3))
    model = backend.prepare(model)
    optimizer = ss.SGD(model.parameters(), lr=0.1, backend=backend)
    last, count = extra(model), itertools.count(1)

    @backend.step
    def step(x):
        loss = (call(model, x) if call else model(x)).square().mean()
        loss.backward()
        if next(count) % every == 0:
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            last()
        return loss

    for x in backend.batches(loader):
        step(x)
        if inside:
            inside(model)


def in_a_dict(update):
    def extra(model):
        averages = {"bias": model[0].bias.detach().clone()}
        return lambda: update(averages, model[0].bias)

    return partial(train, extra=extra)


def in_a_copy(backend):
    twin = backend.prepare(nn.Linear(3, 3))
    train(backend, lambda model: lambda: twin.bias.mul_(0.9).add_(model[0].bias))


def in_a_buffer(model):
    (bias,) = [value for name, value in model.state_dict().items() if name == "0.bias"]
    return lambda: model.average.mul_(0.9).add_(bias)


def nested(backend):
    def evaluate(model):
        for x in backend.batches(LOADER):
            backend.step(model.__call__)(x)

    train(backend, inside=evaluate)


def one_after_another(backend):
    train(backend)
    train(backend)


#: Each with what its refusal says, or None if it is sound.
LOOPS = {
    "in place": (in_a_dict(lambda d, new: d["bias"].mul_(0.9).add_(new)), "a buffer"),
    "through a view": (in_a_dict(lambda d, new: d["bias"].detach()[:2].add_(new[:2])), "a buffer"),
    "rebound": (in_a_dict(lambda d, new: d.update(bias=0.9 * d["bias"] + new)), "buffer"),
    "in another model": (in_a_copy, None),
    "never stepped": (partial(train, every=4), "never reached"),
    "nested": (nested, "End the training loop"),
    "short last batch": (partial(train, loader=DataLoader(torch.ones(6, 3), 4)), "drop_last"),
    "two sizes": (partial(train, loader=[torch.ones(n, 3) for n in (2, 2, 5)]), "(5, 3)"),
    "a short stream": (partial(train, loader=deque(torch.ones(6, 3).split(4))), "(2, 3)"),
    "dropped last batch": (
        partial(train, loader=DataLoader(torch.ones(6, 3), 4, drop_last=True)),
        None,
    ),
    "in a buffer": (partial(train, extra=in_a_buffer), None),
    "overwritten": (in_a_dict(lambda d, new: d["bias"].copy_(new)), None),
    "only parts called": (partial(train, call=lambda model, x: model[1](model[0](x))), None),
    "one after another": (one_after_another, None),
}


def refusal(backend, name):
    try:
        LOOPS[name][0](backend)
    except ss.PortabilityError as error:
        assert {finding.file for finding in error.findings} == {__file__}, error
        return str(error)
    return None


def assert_verdict(name, message):
    expected = LOOPS[name][1]
    assert message is None if expected is None else expected in (message or "it passed"), message
