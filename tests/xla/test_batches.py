"""Batches on two replicas, which are threads of one process."""

import gc

import pytest
import torch
import torch_xla.debug.metrics as metrics
from torch import nn
from torch.utils.data import DataLoader

import samestep as ss
from samestep.utils.trees import map_tensors
from tests.ranks.bodies import on_ranks
from tests.ranks.test_batches import *  # noqa: F403
from tests.ranks.test_batches import LOADERS, seed_all


@on_ranks
def test_later_passes_compile_nothing(backend):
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


class Numbers:
    """The numbers below 40, of which one may be unreadable."""

    def __init__(self, broken=None):
        self.broken = broken

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor([index, 1 / (index != self.broken)])


def with_a_worker(**options):
    return DataLoader(Numbers(options.pop("broken", None)), 4, num_workers=1, **options)


def uploads():
    return metrics.metric_data("TransferToDeviceTime")[0]


def test_the_next_batch_is_uploaded_early_and_changes_no_graph():
    xla, counts = ss.get_backend("xla"), []
    step = xla.step(lambda x: x.square().sum())
    metrics.clear_all()
    batches = xla.batches(with_a_worker(), 12)
    step(next(batches))
    assert uploads() == 2
    for x in batches:
        loss = step(x)
        counts.append(xla.inspector.graph_counts())
    assert counts[0] == counts[-1] and not any("aten::" in name for name in counts[-1])
    assert loss.item() == 4**2 + 5**2 + 6**2 + 7**2 + 4


def test_reading_early_changes_neither_the_order_nor_a_position():
    def run(backend):
        torch.manual_seed(0)
        loader = with_a_worker(shuffle=True, generator=torch.Generator().manual_seed(1))
        batches = backend.batches(loader, 12)
        seen = [(x, torch.rand(1), batches.state_dict()) for x in batches]
        return map_tensors(torch.Tensor.tolist, seen)

    assert run(ss.get_backend("xla")) == run(ss.get_backend("cpu"))


def test_a_batch_that_fails_does_so_in_its_turn():
    batches = ss.get_backend("xla").batches(with_a_worker(broken=9))
    assert [next(batches)[0, 0].item() for _ in range(2)] == [0, 4]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    gc.collect()  # which ends the worker, whose fork holds the shared ranks' sockets open
