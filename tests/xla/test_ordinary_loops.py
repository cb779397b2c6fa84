"""The body of a loop is a step on XLA."""

import pytest
import torch
import torch.nn.functional as F

import samestep as ss
from benchmarks.patterns import kit
from tests import saved_models
from tests.core.test_ordinary_loops import assert_as_on_the_cpu


@pytest.mark.parametrize("name", ["accuracy_after_the_read", "gan", "portable_dropout"])
def test_a_loop_has_the_cpu_s_numbers(name):
    assert_as_on_the_cpu(ss.get_backend("xla"), name)


def test_a_loop_that_reads_nothing_runs_one_graph_for_each_batch():
    def compilations(rows):
        before, total = backend.inspector.graph_counts()["compilations"], backend.zeros([1])
        for x, y in backend.batches(kit.loader(rows)):
            total += F.cross_entropy(model(x), y).detach()
        total.item()
        return backend.inspector.graph_counts()["compilations"] - before

    backend = ss.get_backend("xla")
    model = backend.prepare(kit.net())
    assert compilations(12) > 0 and compilations(24) == 0


def mean_losses(backend):
    backend.seed(0, portable=True)
    (model, optimizer), losses = kit.setup(backend, kit.net(torch.nn.Dropout(0.5)), ss.SGD), []
    for x, y in backend.batches(kit.loader(12)):
        loss = kit.fit(model, optimizer, x, y)
        if backend.rank == 0:  # which must not part the replicas' graphs
            (loss * 2).item()
        losses.append(backend.all_reduce(loss, "mean").item())
    backend.seed(0)
    return losses


def test_replicas_draw_the_masks_of_one_cpu(pool):
    assert pool.run(mean_losses) == [pytest.approx(mean_losses(ss.Backend()), abs=1e-5)] * 2


def test_saved_models_open_without_samestep(tmp_path):
    saved_models.save(ss.get_backend("xla"), tmp_path)
    saved_models.assert_they_open(tmp_path)
