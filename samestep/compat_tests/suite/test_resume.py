"""A run that is saved, and loaded into new objects, continues bit for bit."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss
from samestep.compat_tests.recipes import recipe, recipe_names


def make_batches(rank, first, steps):
    def batch(step):
        generator = torch.Generator().manual_seed(100 * step + rank)
        return torch.randn(4, 12, generator=generator), torch.randn(4, 8, generator=generator)

    return [batch(step) for step in range(first, first + steps)]


class Run:
    """A layer with more weights than any recipe sends in a step, so that residuals build up."""

    def __init__(self, backend, optimizer, seed):
        torch.manual_seed(seed)
        self.backend, self.model = backend, backend.prepare(nn.Linear(12, 8))
        self.optimizers = recipe(optimizer).build(self.model, backend)
        names = ["optimizer", "preconditioner"]
        self.objects = dict(zip(names, reversed(self.optimizers), strict=False), model=self.model)

    def take(self, first, steps, save_to=None):
        @self.backend.step
        def step(inputs, targets):
            loss = F.mse_loss(self.model(inputs), targets)
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
            self.optimizers[-1].zero_grad()
            return loss

        loader = partial(make_batches, self.backend.rank, first, steps)
        for done, batch in enumerate(self.backend.batches(loader, steps, sharded=True), start=1):
            step(*batch)
            if save_to is not None and done == steps:
                ss.save(save_to, **self.objects)

    def tensors(self):
        found = dict(self.model.named_parameters())
        for name, param in self.model.named_parameters():
            found |= {f"{key} of {name}": t for key, t in self.optimizers[-1].state[param].items()}
        return found

    def values(self):
        return {name: self.backend.to_host(t).clone() for name, t in self.tensors().items()}


@pytest.mark.needs("numbers")
@pytest.mark.parametrize("optimizer", recipe_names())
def test_exact(backend, optimizer, tmp_path):
    whole = Run(backend, optimizer, seed=0)
    whole.take(0, 3, save_to=tmp_path)
    saved = whole.values()
    whole.take(3, 3)

    resumed = Run(backend, optimizer, seed=1)
    before = resumed.tensors()
    ss.load(tmp_path, **resumed.objects)
    replaced = [name for name, tensor in resumed.tensors().items() if tensor is not before[name]]
    assert not replaced, f"Loading replaced {replaced}, which a compiled step would not notice"
    torch.testing.assert_close(resumed.values(), saved, rtol=0, atol=0)
    resumed.take(3, 3)
    assert not torch.equal(whole.values()["weight"], saved["weight"]), "The run does not train"
    torch.testing.assert_close(resumed.values(), whole.values(), rtol=0, atol=0)
