"""K-FAC on real XLA: its graphs, by XLA's own counters, and two replicas."""

import math

import pytest
import torch
import torch.nn.functional as F
import torch_xla.debug.metrics as metrics
from torch import nn

import samestep as ss
from tests.kfac import on_ranks
from tests.kfac.reference import assert_close, backward, batch, mlp, take_steps, weights


def small_conv_net():
    torch.manual_seed(0)
    conv = nn.Conv2d(1, 2, 2, stride=2, padding=1, padding_mode="reflect")
    parts = [nn.Unflatten(1, (1, 2, 2)), conv, nn.ReLU(inplace=True), nn.Flatten(2)]
    return nn.Sequential(
        *parts, nn.Linear(4, 2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(4, 3)
    )


@pytest.mark.parametrize("eigen", [True, False], ids=["eigen", "inverse"])
def test_each_phase_is_one_graph_with_no_fallback(eigen):
    def train(backend):
        model = backend.prepare(small_conv_net())
        options = {"factor_update_freq": 2, "inv_update_freq": 4, "use_eigen_decomp": eigen}
        kfac = ss.KFAC(model, backend=backend, **options)
        sgd = ss.SGD(model.parameters(), lr=0.1, backend=backend)

        @backend.step
        def step(x, y):
            F.cross_entropy(model(x), y).backward()
            kfac.step()
            sgd.step()
            sgd.zero_grad()

        batches = list(backend.batches(list(map(batch, range(12)))))
        metrics.clear_all()
        for number, (x, y) in enumerate(batches):
            kfac.param_groups[0].update(lr=number % 3 / 2, damping=1 / (1 + number))
            step(x, y)
        return backend.inspector and backend.inspector.graph_counts(), weights(model)

    counts, ours = train(ss.get_backend("xla"))
    assert counts == {"compilations": 3, "transfers to the host": 0}
    assert_close(ours, train(ss.get_backend("cpu"))[1], atol=1e-4)


def test_an_overflow_is_announced_within_100_steps():
    xla = ss.get_backend("xla")
    model = xla.prepare(mlp())
    kfac = ss.KFAC(model, backend=xla, factor_update_freq=1000, inv_update_freq=1000)
    backward(model, 0, input_scale=math.inf)
    kfac.step()
    model.zero_grad()
    with pytest.warns(RuntimeWarning) as said:
        take_steps(model, [kfac], range(99))
    assert "overflowed" in str(said[0].message)


def test_two_replicas_share_out_equal_layers_and_say_which_they_cannot(pool):
    # The shipped suite compares all three strategies with one worker here too.
    options = {"comm_method": "mem-opt"}
    results = on_ranks.assert_matches_one_worker(pool, options)
    first, second = (result["report"].layers for result in results)
    assert [first[name].workers for name in "579"] == [(0,), (1,), (0, 1)]
    assert first["5"].bytes == second["7"].bytes > first["7"].bytes == second["5"].bytes
    said = results[0]["said"] + results[1]["said"]  # the replicas are threads, with one log
    assert "4 of 6 layers are held by more than 1" in said[0]
