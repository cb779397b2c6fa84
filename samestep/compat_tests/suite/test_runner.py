"""`batches`, `step` and `on_host`: each rank gets its share, and the host sees every step."""

from functools import partial

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.needs("numbers")


def two_batches(rows):
    return list(torch.arange(2.0 * rows).view(2, rows, 1))


@pytest.mark.parametrize("sharded", [False, True], ids=["split", "sharded"])
def test_batches_reach_the_host_through_a_step(backend, sharded):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 2)
    model, seen = backend.prepare(model), []

    @backend.step
    def double(batch):
        return model(batch).detach()

    def keep(result):
        seen.append((result.device.type, result.tolist()))

    loader = partial(two_batches, 2 * backend.world_size)
    for batch in backend.batches(loader, steps=3, sharded=sharded):
        backend.on_host(keep, double(batch))
    mine = slice(None) if sharded else slice(2 * backend.rank, 2 * backend.rank + 2)
    expected = [("cpu", (2 * loader()[number][mine]).tolist()) for number in (0, 1, 0)]
    assert seen == expected, f"Rank {backend.rank} saw {seen}, not {expected}"
