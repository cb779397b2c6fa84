"""Ports on real XLA: the original's numbers, no compilation after step 2, and no host read."""

import pytest
import torch

import samestep as ss
from benchmarks import porting
from tests.porting import specimens
from tests.porting.harness import drawn, weights
from tests.porting.test_uncaptured import (  # noqa: F401
    test_gradients_are_averaged_and_noise_parts_no_replicas,
    test_lbfgs_searches_one_line_on_all_ranks,
    uncapture,
)


@pytest.mark.parametrize("cls", [torch.optim.RAdam, specimens.SharedNorm])
def test_one_graph(cls):
    ss.get_backend("xla")
    assert porting.verdict(cls, "xla") == porting.PASSED


class Model(torch.nn.ParameterList):
    def gradients(self, seed, spoiled=False):
        for param, grad in zip(self, drawn(seed), strict=True):
            param.grad = (grad * (torch.nan if spoiled else 1)).to(param.device)


def side_by_side(cls):
    backend, models = ss.get_backend("xla"), [Model(weights()), Model(weights())]
    port = ss.port(cls)(backend.prepare(models[1]).parameters(), backend=backend)
    optimizers = cls(models[0].parameters()), port

    def take(seeds):
        for seed in seeds:
            for model, optimizer in zip(models, optimizers, strict=True):
                model.gradients(seed)
                backend.step(optimizer.step)()
        ours = [backend.to_host(param) for param in models[1]]
        torch.testing.assert_close(ours, [param.data for param in models[0]], rtol=1e-5, atol=1e-6)

    return take, models[1], port


def test_a_check_skips_the_update_and_raises():
    take, model, port = side_by_side(specimens.OtherSideFails)
    take(range(2))
    model.gradients(9, spoiled=True)
    with pytest.raises(RuntimeError, match="overflow"):
        ss.get_backend("xla").step(port.step)()
    take(range(2, 5))


def test_the_original_takes_over_in_mid_run():
    take, _, port = side_by_side(specimens.KeepsAWindow)
    take(range(2))
    uncapture(port)
    take(range(2, 4))
