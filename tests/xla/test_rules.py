"""With shard_state on two replicas, a rule that is not what it claims takes the right steps."""

import pytest
import torch

from tests.ranks.bodies import on_ranks
from tests.sharding.test_rules import follow, pair_of


@pytest.mark.parametrize("name", ["centralizes", "takes a norm"])
@on_ranks
def test_a_false_claim_changes_no_step(backend, name):
    follow(backend, name, [(7, 5), (5,)])


@on_ranks
def test_no_part_repeats_anothers_noise(backend):
    backend.seed(0)
    pair = pair_of(backend, lambda w, g: torch.rand_like(g), [(4, 5)]).step()
    assert pair.sharded.state_dict()["state"][0]["velocity"].unique().numel() == 20
