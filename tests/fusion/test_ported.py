"""A port's rule compiles, with the numbers that it shares among parameters."""

import torch

import samestep as ss
from tests.porting.harness import assert_same, take, weights


def test_a_fused_port_takes_the_originals_steps():
    pair = torch.optim.RAdam(weights()), ss.port(torch.optim.RAdam)(weights(), fused=True)
    for optimizer in pair:
        take(optimizer, range(8))
    assert_same(*pair)
