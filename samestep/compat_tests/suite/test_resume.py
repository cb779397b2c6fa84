"""A run that is saved, and loaded into new objects, continues bit for bit."""

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.compat_tests.suite.judging import assert_identical
from samestep.compat_tests.suite.resuming import SmallRun
from samestep.compat_tests.workloads.job import Job
from samestep.compat_tests.workloads.recipes import recipe_names


@pytest.mark.needs("numbers")
@pytest.mark.parametrize("optimizer", recipe_names())
def test_exact(backend, optimizer, common, tmp_path):
    whole = SmallRun(backend, optimizer, seed=0, **common)
    whole.take(0, 3, save_to=tmp_path)
    saved = whole.values()
    whole.take(3, 3)

    resumed = SmallRun(backend, optimizer, seed=1, **common)
    before = resumed.tensors()
    ss.load(tmp_path, **resumed.objects)
    replaced = [name for name, tensor in resumed.tensors().items() if tensor is not before[name]]
    loaded = resumed.values()
    resumed.take(3, 3)  # before any verdict, which would leave the other ranks waiting here
    end = whole.values()
    assert not replaced, f"Loading replaced {replaced}, which a compiled step would not notice"
    assert_identical(loaded, saved, "What was loaded is not what was saved")
    assert not any(t.isnan().any() for t in (*saved.values(), *end.values())), "The run gives NaN"
    assert not torch.equal(end["weight"], saved["weight"]), "The run does not train"
    assert_identical(resumed.values(), end, "The resumed run differs")


@pytest.mark.needs("numbers")
def test_tied_weights(backend, common, tmp_path):
    def sgd(model, backend):
        return ss.SGD(model.parameters(), lr=0.25, momentum=0.5, backend=backend, **common)

    def build(value):
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
        model[1].weight = model[0].weight = nn.Parameter(torch.full((3, 2), value))
        return Job(backend, model, sgd, lambda model, tokens: model(tokens).sum() / 2)

    # Both uses together give each element w a gradient of 3w.
    (first := build(1.0)).run([torch.arange(3)], sharded=True)
    ss.save(tmp_path, **first.objects)
    ss.load(tmp_path, **(second := build(9.0)).objects)
    second.run([torch.arange(3)], sharded=True)
    model, optimizer = second.model, second.optimizer
    assert model[1].weight is model[0].weight, "The weights are no longer tied"
    assert [int(backend.to_host(state["step"])) for state in optimizer.state.values()] == [2]
    weight, right = backend.to_host(model[1].weight), 0.25 - 0.25 * (0.5 * 3 + 3 * 0.25)
    assert (weight == right).all(), f"The tied weight is {weight.tolist()}, not {right}"
