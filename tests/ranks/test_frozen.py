"""Frozen parameters' state, on ranks that do not all treat it alike."""

import torch
import torch.distributed as dist

import samestep as ss
from tests.core.test_frozen import build, share, train
from tests.ranks.bodies import on_ranks


@on_ranks
def test_a_broadcast_fills_it(backend):
    model, optimizer = build()
    slot = optimizer.state[model[0].weight]["exp_avg"]
    if backend.rank == 0:
        slot.add_(3)
    if backend.name == "horovod":
        import horovod.torch as hvd

        hvd.broadcast_(slot, 0)
    else:
        dist.broadcast(slot, 0)
    assert torch.equal(optimizer.state_dict()["state"][0]["exp_avg"], torch.full((100, 100), 3.0))


@on_ranks
def test_an_exchange_goes_on_when_it_wakes_on_one_rank(backend):
    def run(held):
        model, optimizer = build(lambda params, lr: ss.DGCSGD(params, lr=lr, backend=backend))
        state = optimizer.state[model[0].weight]
        kept = [slot.numpy() for slot in state.values() if held and slot.ndim]
        train(model, optimizer)
        assert share(optimizer) == 1 if kept else share(optimizer) < 0.012
        model[0].weight.grad = torch.rand(100, 100) if backend.rank == 0 else None
        optimizer.step()
        train(model.requires_grad_(True), optimizer)
        return model.state_dict()

    expected = run(held=True)
    for held in (False, backend.rank == 0):
        torch.testing.assert_close(run(held), expected)
