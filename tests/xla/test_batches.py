"""Batches on two replicas, which are threads of one process."""

import torch
from torch import nn

from tests.ranks.bodies import on_ranks
from tests.ranks.test_batches import *  # noqa: F403
from tests.ranks.test_batches import LOADERS, seed_all


@on_ranks
def test_neither_later_passes_nor_the_watch_compile(backend):
    seed_all(backend.rank)
    model, counts = backend.prepare(nn.Linear(4, 7)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @backend.step
    def step(ids):
        loss = model(ids.float()).tanh().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return backend.all_reduce(loss)

    for ids in backend.batches(LOADERS["late numpy"](backend.rank), 26):
        step(ids)
        counts.append(backend.inspector.graph_counts()["compilations"])
    assert counts[1] == counts[-2]
