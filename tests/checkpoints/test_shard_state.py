"""Checkpoints of `shard_state`, in which each rank writes and reads a range of every slot."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import samestep as ss
from tests.lookaheads import Listed
from tests.ranks.bodies import on_ranks
from tests.support import assert_identical, take_steps

KINDS = {
    "ours": ss.LAMB,
    "ported": lambda *args, **common: ss.port(torch.optim.RMSprop)(*args, **common),
    "wrapped": lambda *args, **common: Listed(ss.AdamW(*args, **common)),
}


@on_ranks
@pytest.mark.parametrize("kind", KINDS)
def test_state_goes_from_parts_to_whole_and_back(backend, tmp_path, kind):
    def build(sharded):
        model = backend.prepare(nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 1)))
        return model, KINDS[kind](model.parameters(), backend=backend, shard_state=sharded)

    def whole_state(optimizer):
        state = getattr(optimizer, "optimizer", optimizer).state_dict()["state"]
        return [
            {name: backend.to_host(value) for name, value in state[key].items()} for key in state
        ]

    run = build(sharded=True)
    take_steps(run[1], [0, 1])
    expected = whole_state(run[1])
    ss.save(tmp_path, *run)
    (mine,) = tmp_path.glob(f"*rank{backend.rank}*")
    assert max(map(torch.numel, load_file(mine).values())) == [8, 7][backend.rank]
    for sharded in (True, False, True):
        ss.load(tmp_path, *(run := build(sharded)))
        assert_identical(whole_state(run[1]), expected)
        ss.save(tmp_path, *run)
