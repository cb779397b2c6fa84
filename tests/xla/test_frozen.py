"""Frozen parameters' state stays off an XLA device until it is needed."""

import copy
from functools import partial

import pytest
import torch
import torch_xla.core.xla_model as xm
from torch import nn

import samestep as ss
from samestep.state.lazy_fill import is_unmaterialized
from tests.core.test_frozen import through_two_views
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree

WRITES = [
    lambda tensor: None,
    lambda tensor: tensor.add_(1).mul_(2),
    lambda tensor: tensor.view(-1)[::7].fill_(2),
    lambda tensor: tensor.data.add_(1),
    lambda tensor: tensor.__setitem__((slice(2), 3), 4),
    lambda tensor: tensor.add_(1)[2].mul_(3),
    lambda tensor: torch.add(tensor, 1, out=tensor),
    through_two_views,
    lambda tensor: setattr(tensor, "data", tensor + 1),
    lambda tensor: tensor.copy_(torch.arange(64.0).view(8, 8)),
    lambda tensor: torch._foreach_add_([tensor], 1),
]


def build(backend, kind):
    torch.manual_seed(0)
    model = backend.prepare(nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 1)))
    model[0].requires_grad_(False)
    optimizer = kind(model.parameters(), lr=0.1, initial_accumulator_value=0.5)

    @backend.step
    def step(batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return model, optimizer, partial(step, backend.tensor(torch.ones(3, 8)))


@pytest.mark.parametrize("write", WRITES)
def test_it_sleeps_through_a_resume_and_then_trains_as_in_torch(write, tmp_path):
    xla, cpu, weights = ss.get_backend("xla"), ss.get_backend("cpu"), []
    for backend, kind in ((xla, partial(ss.Adagrad, backend=xla)), (cpu, torch.optim.Adagrad)):
        model, optimizer, step = build(backend, kind)
        slot = optimizer.state[model[0].weight]["sum"]
        step()
        if backend is xla:
            ss.save(tmp_path / "run", model=model, optimizer=optimizer)
            ss.load(tmp_path / "run", model=model, optimizer=optimizer)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            xm.save({"sum": slot}, tmp_path / "slot.pt")
            saved = torch.load(tmp_path / "slot.pt", weights_only=True)["sum"]
            assert torch.equal(saved, slot.cpu()) and saved.eq(0.5).all()
            assert is_unmaterialized(slot) and slot.device == model[0].weight.device
        write(slot)
        step()
        model.requires_grad_(True)
        step()
        step()
        weights.append([tensor.detach().cpu() for tensor in (slot, *model.parameters())])
    assert_agree(*weights)


@on_ranks
def test_replicas_prune_and_unfreeze_it(backend):
    weights = []
    for dormant in (True, False):
        model, optimizer, step = build(backend, partial(ss.Adagrad, backend=backend))
        slot = optimizer.state[model[0].weight]["sum"]
        if not dormant:
            optimizer.state[model[0].weight]["sum"] = slot.clone()
        step()
        assert is_unmaterialized(optimizer.state[model[0].weight]["sum"]) == dormant
        optimizer.set_masks({model[0].weight: torch.ones(8, 8).triu()})
        model.requires_grad_(True)
        step()
        weights.append(backend.to_host(model[0].weight))
    assert_agree(*weights)
