"""Steps that take tensors from the host, which strict and Cerebras must judge alike."""

import itertools
import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep as ss
from tests.wafer_loops import LOADER


class Holder:
    """Not a module, so `prepare` moves nothing of it."""

    def __init__(self):
        self.table, self.kept, self.count = torch.arange(3.0), None, itertools.count(1)
        self.array, self.weight = np.float32([1, 2, 3]), nn.Parameter(torch.ones(3))


def moved_once(x, held):
    held.table = held.table.to(x.device)
    return x * held.table


def assigned(x, held):
    y = x.clone()
    y[:, [2, 0]] = x[:, :2] * 2
    return y


def recomputed(x, held):
    x = x.clone().requires_grad_()
    return checkpoint(lambda x: (x * torch.arange(3.0).to(x)).sin(), x, use_reentrant=False)


#: The same in every step.
CONSTANT = {
    "positions": lambda x, held: x * torch.arange(3).to(x.device),
    "a mask": lambda x, held: x.masked_fill(torch.ones(2, 3).tril().bool().to(x.device), 2),
    "a long list": lambda x, held: x * torch.tensor([[*range(300)]], device=x.device)[:, 5:8],
    "new_tensor": lambda x, held: x * x.new_tensor([1, 2, 3]),
    "numpy's": lambda x, held: x * torch.from_numpy(np.arange(3.0)).float().to(x.device),
    "half precision": lambda x, held: x * torch.arange(6.0).bfloat16()[::2].to(x.device),
    "indices": lambda x, held: x[:, [2, 0, 1]] + x[:, torch.arange(3).flip(0)],
    "assigned": assigned,
    "indices of a weight": lambda x, held: x.clone().requires_grad_()[:, torch.arange(3)],
    "copied": lambda x, held: x * torch.empty_like(x).copy_(torch.eye(2, 3)),
    "then changed": lambda x, held: x * torch.arange(3.0).to(x.device).add_(1),
    "an older table": lambda x, held: x * held.table.to(x.device),
    "moved once": moved_once,
    "recomputed": recomputed,
    "the device's noise": lambda x, held: x + torch.rand_like(x),
}


def changed_in_place(x, held):
    return x * held.table.add_(1).to(x.device)


def changed_afterwards(x, held):
    y = x * held.table.to(x.device)
    held.table = held.table + 1
    return y


def changed_on_the_device(x, held):
    held.table = held.table.to(x.device) + 1
    return x * held.table


def changed_by_numpy(x, held):
    held.array += 1
    return x * torch.from_numpy(held.array).to(x.device)


def drawn_into(x, held):
    table = torch.ones(3)
    table[0] = torch.rand((), generator=torch.Generator())
    return x * table.to(x.device)


VARYING = {
    "torch's noise": lambda x, held: x + torch.randn(2, 3).to(x.device),
    "numpy's noise": lambda x, held: x + torch.from_numpy(np.random.rand(3)).float().to(x.device),
    "Python's noise": lambda x, held: x + torch.tensor([random.random()] * 3, device=x.device),
    "one random number": lambda x, held: x * (1 + torch.rand(())),
    "a permutation": lambda x, held: x[:, torch.randperm(3)],
    "a counter": lambda x, held: x * (torch.arange(3) + next(held.count)).to(x.device),
    "a counted list": lambda x, held: x * torch.tensor([next(held.count)], device=x.device),
    "counted indices": lambda x, held: x[:, [next(held.count) % 3, 0, 1]],
    "trained": lambda x, held: x * torch.ones(3, requires_grad=True).to(x.device),
    "drawn into": drawn_into,
    "changed in place": changed_in_place,
    "changed afterwards": changed_afterwards,
    "changed on the device": changed_on_the_device,
    "changed by numpy": changed_by_numpy,
}

CHANGES = {
    "changed": lambda held: held.table.mul_(2),
    "replaced": lambda held: setattr(held, "table", torch.ones(3) * next(held.count)),
    "made anew": lambda held: setattr(held, "table", torch.ones(3)),
}
#: What the loop does around steps that use `held.table`.
BETWEEN_STEPS = {
    f"{how} {when}": (CHANGES[how], when) for how in CHANGES for when in ("before", "after")
}


def train(backend, use, change=None, when=None, marked=True):
    model, held = backend.prepare(nn.Linear(3, 3)), Holder()
    optimizer = ss.SGD(model.parameters(), lr=0.1, backend=backend)

    def step(x):
        model(use(x, held)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step = backend.step(step) if marked else step
    for x in backend.batches(LOADER):
        if when == "before":
            change(held)
        step(x)
        if when == "after":
            change(held)


def is_refused(backend, name, marked=True):
    """Whether it is, and by lines of this file."""
    use = (CONSTANT | VARYING).get(name, CONSTANT["an older table"])
    try:
        train(backend, use, *BETWEEN_STEPS.get(name, ()), marked=marked)
    except ss.PortabilityError as error:
        assert {finding.file for finding in error.findings} == {__file__}, error
        assert "a second time" not in str(error)
        return True
    return False
