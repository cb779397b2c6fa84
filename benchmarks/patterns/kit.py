"""The small model and data that the patterns share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep as ss

PATTERNS = {}
BATCHES, ROWS = 6, 4


def pattern(function):
    """A loop as people write it. If a wafer cannot take it, a line says `# refused`."""
    PATTERNS[function.__name__] = function
    return function


def loader(rows=BATCHES * ROWS, **options):
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(rows, 5, generator=generator)
    return DataLoader(TensorDataset(points, points[:, :3].argmax(1)), ROWS, **options)


def net(*middle):
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def setup(backend, model=None, cls=ss.AdamW, **options):
    model = backend.prepare(model or net())
    return model, cls(model.parameters(), lr=0.05, backend=backend, **options)


def train(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def fit(model, optimizer, x, y):
    return train(optimizer, F.cross_entropy(model(x), y))
