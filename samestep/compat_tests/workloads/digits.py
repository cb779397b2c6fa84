"""A small convolutional net and the UCI handwritten digits (see data/README.md)."""

from __future__ import annotations

import gzip
import itertools
import math
from collections.abc import Iterator
from importlib.resources import files

import numpy as np
import torch
from torch import Tensor, nn

BATCH_SIZE = 96  # 1, 2, 3, 4, 6, 8 and more ranks can split it
Batch = tuple[Tensor, Tensor]


def load() -> tuple[Batch, Batch]:
    """(images, labels) for training, and the same for a held-out fifth."""
    packed = (files("samestep.compat_tests") / "data/digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(packed).decode().splitlines(), delimiter=",")
    images = torch.from_numpy(table[:, :64] / 8 - 1).float().view(-1, 1, 8, 8)
    labels = torch.from_numpy(table[:, 64]).long()
    held_out = torch.arange(len(labels)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def training_batches(seed: int, size: int = BATCH_SIZE, start: int = 0) -> Iterator[Batch]:
    """An endless stream of global batches, from batch number `start` on."""
    (images, labels), _ = load()
    # numpy's legacy generator gives the same numbers in every version; torch's need not.
    rng = np.random.RandomState(seed)
    epochs = (torch.from_numpy(rng.permutation(len(labels))) for _ in itertools.count())
    batches = (rows for order in epochs for rows in order.split(size) if len(rows) == size)
    return ((images[rows], labels[rows]) for rows in itertools.islice(batches, start, None))


def held_out_batch() -> list[Batch]:
    """All the held-out digits, as a loader of one batch."""
    return [load()[1]]


def make_net(seed: int) -> nn.Module:
    """It has no dropout or batch norm, so its mean gradient is the same on any number of ranks."""
    # Tanh is smooth: at ReLU's kink, a difference in rounding would change a gradient.
    net = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    rng = np.random.RandomState(seed)
    with torch.no_grad():
        for param in net.parameters():
            deviation = 1 / math.sqrt(param[0].numel()) if param.ndim > 1 else 0.01
            param.copy_(torch.from_numpy(rng.normal(0, deviation, param.shape)))
    return net
