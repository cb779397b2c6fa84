"""A run that is saved, and loaded into new objects, continues bit for bit."""

from functools import partial

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.compat_tests.resuming import Run
from samestep.compat_tests.workloads.recipes import recipe_names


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


@pytest.mark.needs("numbers")
def test_tied_weights(backend, tmp_path):
    def build(value):
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
        model[1].weight = model[0].weight = nn.Parameter(torch.full((3, 2), value))
        model = backend.prepare(model)
        return model, ss.SGD(model.parameters(), lr=0.25, momentum=0.5, backend=backend)

    def take_a_step(model, optimizer):
        @backend.step
        def step(tokens):
            (loss := model(tokens).sum() / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        for tokens in backend.batches(partial(list, [torch.arange(3)]), 1, sharded=True):
            step(tokens)

    # Both uses together give each entry w a gradient of 3w.
    take_a_step(*(first := build(1.0)))
    ss.save(tmp_path, *first)
    model, optimizer = build(9.0)
    ss.load(tmp_path, model, optimizer)
    take_a_step(model, optimizer)
    assert model[1].weight is model[0].weight
    assert [int(backend.to_host(state["step"])) for state in optimizer.state.values()] == [2]
    assert (backend.to_host(model[1].weight) == 0.25 - 0.25 * (0.5 * 3 + 3 * 0.25)).all()
