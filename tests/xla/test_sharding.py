"""shard_state on two replicas, where the rank is data and a rule sees tensors that look whole."""

import functools

import pytest
import torch

import samestep as ss
from tests.checkpoints.test_shard_state import (  # noqa: F401 (pytest collects it)
    test_state_goes_from_parts_to_whole_and_back,
)
from tests.ranks.bodies import on_ranks
from tests.sharding.runs import Adafactor, Pair, Prying

SHAPES = [(7, 5), (5,), ()]


@pytest.mark.parametrize("make", [Adafactor, Prying])
@on_ranks
def test_other_peoples_steps(backend, make):
    Pair(backend, make, SHAPES).step(2).check()


@on_ranks
def test_a_port_follows_its_original(backend):
    Pair(backend, ss.port(torch.optim.NAdam), SHAPES, plain=torch.optim.NAdam).step(2).check()


@on_ranks
def test_masks_remainders_and_a_state_dict(backend):
    pair = Pair(backend, ss.LAMB, SHAPES, torch.bfloat16).step()
    for _, optimizer in pair.both():
        optimizer.prune(0.5)
    pair.sharded.load_state_dict(pair.whole.state_dict())
    pair.step().check()


@on_ranks
def test_an_overflow_does_not_spread_to_later_collectives(backend):
    with backend.graph():
        spoiled = backend.all_gather(backend.tensor([torch.inf, 1.0]))
        later = backend.all_reduce(backend.ones((2,))), backend.all_gather(backend.ones((2,)))
    assert backend.to_host(spoiled).tolist() == [[torch.inf, 1]] * 2
    assert [backend.to_host(tensor).tolist() for tensor in later] == [[2, 2], [[1, 1], [1, 1]]]


@on_ranks
def test_any_use_gets_the_mean(backend):
    def clip(params, optimizer):
        torch.nn.utils.clip_grad_norm_(params, 1.0)

    def clamp(params, optimizer):
        for param in params:
            param.grad.data.clamp_(-0.1, 0.1)

    sgd = functools.partial(ss.SGD, lr=1.0)
    Pair(backend, sgd, SHAPES).step().step(1, clip).step(1, clamp).check()
