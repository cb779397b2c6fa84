"""Gives the examples in strict's table of operations to a backend."""

import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from samestep.quirks.mends import Mender
from samestep.quirks.operations import table

ROWS = list(table().values())


def operands():
    """A loader of one batch. Examples know its tensors by these names, and `w` and `c` too."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 4, 6, generator=generator)
    whole = torch.randint(4, (4, 6), generator=generator, dtype=torch.int32)
    tensors = {
        "x": x,
        "y": y,
        "v": x[0] + y[1],
        "t": y.sum(),
        "s": x @ x.T + torch.eye(4),
        "m": x > 0,
        "i": whole,
        "n": whole,
        "k": torch.tensor([2, 0, 3], dtype=torch.int32),
    }
    return [{name: tensor[None].clone() for name, tensor in tensors.items()}]


class Examples(nn.Module):
    """Evaluates some rows' examples, with `w` a parameter and `c` a Python number."""

    def __init__(self, rows):
        super().__init__()
        self.w = nn.Parameter(operands()[0]["y"][0] / 2)
        self.rows = rows

    def forward(self, batch, c=0.3):
        def train(output):
            output.square().sum().backward()
            grad, self.w.grad = self.w.grad, None
            return grad

        names = {name: tensor[0] for name, tensor in batch.items()}
        names |= {name: names[name].long() for name in "ik"}
        names |= {"torch": torch, "F": F, "train": train, "w": self.w, "c": c}
        # Cerebras refuses a graph that uses nothing of its batch.
        return [eval(row.example, names).float() + names["t"] for row in self.rows]


def run_examples(backend, rows, c=0.3):
    """The examples' results, from one step without mends: the table is of the vendors alone."""
    model, results = backend.prepare(Examples(rows)), []
    with warnings.catch_warnings(), mock.patch.object(backend, "_mender", Mender()):
        step = backend.step(lambda batch: model(batch, c))
        warnings.simplefilter("ignore")
        for batch in backend.batches(operands, steps=1):
            backend.on_host(results.extend, step(batch))
    return results
