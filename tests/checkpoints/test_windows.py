"""A save does not lose a window of accumulation unnoticed."""

import pytest
import torch
from torch import nn

import samestep as ss
from tests.ranks.bodies import on_ranks


def refuses_only_within_a_window(backend, path, **options):
    model = backend.prepare(nn.Linear(4, 2))
    optimizer = ss.AdamW(model.parameters(), backend=backend, accumulation_steps=2, **options)
    batches = backend.batches([torch.ones(2, 4)])
    ends = [optimizer.step, optimizer.zero_grad, model.zero_grad]
    for number, end in enumerate(ends):
        ss.save(path, model, optimizer, progress={"number": number})
        model(backend.ones((4,))).sum().backward()
        with pytest.raises(ss.CheckpointError, match="within a window of accumulation"):
            ss.save(path, model, optimizer, batches=batches, progress={"number": None})
        ss.load(path, backend=backend, progress=(progress := {}))
        assert progress == {"number": number}
        end()
    optimizer.zero_grad()
    model(backend.ones((4,))).sum().backward()
    with pytest.warns(ss.SamestepWarning, match="the state after its last step"):
        ss.save(path, model, optimizer)  # as a loop that ends on a short window does


def test_on_one_rank(tmp_path):
    refuses_only_within_a_window(ss.get_backend("cpu"), tmp_path)


@pytest.mark.parametrize("shard_state", [False, True])
@on_ranks
def test_on_two(backend, tmp_path, shard_state):
    refuses_only_within_a_window(backend, tmp_path, shard_state=shard_state)


def test_a_run_that_is_being_stopped_keeps_its_last_step(tmp_path):
    model, resumed = nn.Linear(4, 2), nn.Linear(4, 2)
    optimizer = ss.AdamW(model.parameters(), accumulation_steps=2)
    model(torch.ones(4)).sum().backward()
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.warns(UserWarning, match="after its last step"):
            ss.save(tmp_path, model, optimizer, batches=ss.get_backend("cpu").batches([]))
    ss.load(tmp_path, resumed)
    assert torch.equal(resumed.weight, model.weight)
