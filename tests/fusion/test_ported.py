"""A port's rule compiles, with the numbers that it shares among parameters."""

import pytest
import torch

import samestep as ss
from tests.porting.harness import assert_same, take, weights


def test_a_fused_port_takes_the_originals_steps():
    pair = torch.optim.RAdam(weights()), ss.port(torch.optim.RAdam)(weights(), fused=True)
    for optimizer in pair:
        take(optimizer, range(8))
    assert_same(*pair)


class Trusting(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                size = p.norm()
                trust = size / p.grad.abs().max() if size > 0 else 1.0
                p.sub_(group["lr"] * trust * (p.grad - p.grad.mean()))


@pytest.mark.filterwarnings("error")  # so it does not fall back
def test_a_port_that_takes_norms_is_fused_too():
    pair = Trusting(weights()), ss.port(Trusting)(weights(), fused=True)
    for optimizer in pair:
        take(optimizer, range(4))
    assert_same(*pair)
