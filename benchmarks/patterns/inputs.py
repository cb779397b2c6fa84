"""Kinds of batches, and loops that call a marked step."""

import dataclasses
from collections import UserDict, namedtuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from benchmarks.patterns.kit import fit, loader, pattern, setup, train

Pair = namedtuple("Pair", "x y")


class Encoding(UserDict):
    """Like transformers' `BatchEncoding`."""

    def to(self, device):
        self.data = {key: value.to(device) for key, value in self.data.items()}
        return self


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


def fit_on(backend, make, take):
    model, optimizer = setup(backend)
    for batch in backend.batches([make(x, y) for x, y in loader()]):
        fit(model, optimizer, *take(batch))
    return model


@pattern
def dict_batches(backend):
    def take(batch):
        batch = {key: value.to(backend.device, non_blocking=True) for key, value in batch.items()}
        return batch["x"], batch.pop("y")

    return fit_on(backend, lambda x, y: {"x": x, "y": y}, take)


@pattern
def encoding_batches(backend):
    return fit_on(backend, lambda x, y: Encoding(x=x, y=y), lambda b: b.to(backend.device).values())


@pattern
def named_tuple_batches(backend):
    return fit_on(backend, Pair, lambda batch: (batch.x, batch.y))


@pattern
def dataclass_batches(backend):
    fit_on(backend, Record, lambda batch: (batch.x, batch.y))  # refused


@pattern
def batches_with_file_names(backend):
    def named(x, y):
        return x, y, [f"{value:.3f}.png" for value in x[:, 0]]

    fit_on(backend, named, lambda batch: batch[:2])  # refused


@pattern
def time_first_batches(backend):
    fit_on(backend, lambda x, y: (x.T, y), lambda b: (b[0].T, b[1]))  # refused


@pattern
def float64_batches(backend):
    fit_on(backend, lambda x, y: (x.double(), y), lambda b: (b[0].float(), b[1]))  # refused


@pattern
def byte_images(backend):
    def take(batch):
        return batch[0].float() / 255, batch[1]

    fit_on(backend, lambda x, y: (x.abs().byte(), y), take)  # refused


@pattern
def short_last_batch(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader(22)):  # refused
        fit(model, optimizer, x, y)


@pattern
def arithmetic_on_the_batch(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader(shuffle=False)):
        x = x.view(len(x), -1).to(backend.device)
        x *= 2
        fit(model, optimizer, (x - x.mean(0)) * torch.ones(5, device=x.device), y)
    return model


def marked(backend):
    model, optimizer = setup(backend)
    return model, optimizer, backend.step(lambda x, y: fit(model, optimizer, x, y).detach())


@pattern
def step_of_a_scaled_batch(backend):
    (model, _, step), losses = marked(backend), []
    for x, y in backend.batches(loader()):
        backend.on_host(lambda loss: losses.append(loss.item()), step(x * 0.5, y))
    return model, losses


@pattern
def step_and_a_total(backend):
    (model, _, step), total = marked(backend), 0
    for x, y in backend.batches(loader()):
        total += step(x, y)
    return model, total.item()


@pattern
def step_and_item(backend):
    model, _, step = marked(backend)
    return model, [step(x, y).item() for x, y in backend.batches(loader())]


@pattern
def step_called_twice(backend):
    (model, _, step), losses = marked(backend), []
    for x, y in backend.batches(loader()):
        backend.on_host(lambda *both: losses.extend(map(float, both)), step(x, y), step(x, y))
    return model, losses


@pattern
def step_and_a_scheduler_by_epoch(backend):
    model, optimizer, step = marked(backend)
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        for x, y in backend.batches(loader()):
            step(x, y)
        scheduler.step()
    return model


@pattern
def step_with_a_hidden_state(backend):
    model, optimizer = setup(backend, nn.Linear(10, 5))

    @backend.step
    def step(x, hidden):
        new = model(torch.cat([x, hidden], 1)).tanh()
        train(optimizer, new.square().mean())
        return new.detach()

    hidden = torch.zeros(4, 5).to(backend.device)
    for x, _ in backend.batches(loader()):
        hidden = step(x, hidden)  # refused


@pattern
def step_with_a_teacher(backend):
    teacher, (model, optimizer) = nn.Linear(5, 3).to(backend.device), setup(backend)
    teacher.requires_grad_(False)
    step = backend.step(lambda x: train(optimizer, F.mse_loss(model(x), teacher(x))))
    for x, _ in backend.batches(loader()):
        step(x)
    return model


@pattern
def update_outside_the_step(backend):
    model, optimizer = setup(backend)
    step = backend.step(lambda x, y: F.cross_entropy(model(x), y).backward())
    for x, y in backend.batches(loader()):
        step(x, y)
        optimizer.step()  # refused
        optimizer.zero_grad()
