"""With shard_state, a rule that is not what it claims still takes a plain loop's steps."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.ranks.bodies import on_ranks
from tests.rules import NOISE, NOT_ELEMENTWISE, SHAPES, Around, Plain
from tests.sharding.runs import Pair

pytestmark = pytest.mark.filterwarnings("ignore:.*(eagerly|unfused)")


def pair_of(backend, direction, shapes=SHAPES, **options):
    make, plain = (partial(cls, direction=direction) for cls in (Around, Plain))
    return Pair(backend, make, shapes, plain=plain, **options)


def follow(backend, name, shapes=SHAPES, **options):
    now = {"on": False}
    pair = pair_of(backend, lambda w, g: NOT_ELEMENTWISE[name](g, now["on"]), shapes, **options)
    pair.step()
    now["on"] = True
    pair.step(2).check()


@pytest.mark.parametrize("kind", ["elementwise", "any_shape"])
@on_ranks
def test_a_false_claim_changes_no_step(backend, kind):
    for name in NOT_ELEMENTWISE:
        follow(backend, name, kind=kind)


@on_ranks
def test_kernels_on_shards_follow_a_rule_that_changes(backend):
    for name in ("takes a norm", "counts", "centralizes"):
        follow(backend, name, fused=True)
    now = {"scale": 1.0}
    pair = pair_of(backend, lambda w, g: now["scale"] * g / (1 + g.norm()), fused=True)
    for now["scale"] in (1.0, 0.9, 0.8):
        pair.step()
    pair.check()


@pytest.mark.parametrize("kind", ["elementwise", "any_shape", "neither"])
@on_ranks
def test_noise_is_that_of_one_rank(backend, kind):
    def seed(params, optimizer):
        torch.manual_seed(pair.steps)

    for noise in NOISE.values():
        now = {"noise": lambda grad: 0}
        pair = pair_of(backend, lambda w, g, now=now: g + now["noise"](g), kind=kind).step()
        now["noise"] = noise
        pair.step(2, seed).check()


@on_ranks
def test_noise_from_numpy_is_not_repeated(backend):
    generator = np.random.default_rng(0)

    def direction(weight, grad):
        return torch.from_numpy(generator.standard_normal(grad.shape)).float()

    pair = pair_of(backend, direction, [(4, 5)] * 2, kind="neither").step()
    velocities = [state["velocity"] for state in pair.sharded.state_dict()["state"].values()]
    assert torch.cat(velocities).unique().numel() == 40


@on_ranks
def test_a_rule_that_asks_which_parameter_it_has_is_refused(backend):
    pair = pair_of(backend, lambda w, g: g * getattr(w, "scale", 1))
    pair.params[1].scale = 2
    with pytest.raises(ValueError, match=r"shard_state.*which parameter.*rule_for"):
        pair.step()
    pair.check()
