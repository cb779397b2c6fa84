"""What joins a prepared model is averaged from its first pass on, and nothing else is."""

import copy

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.engine.gradients.prepared_models import without_averaging
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree


def new_head(model):
    model.requires_grad_(False)
    model[1] = nn.Linear(3, 2).to(model[0].weight.device)


def assigned(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


def model_and_rows(backend):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    return model, torch.randn(backend.world_size, 4)


@pytest.mark.parametrize("change", [new_head, assigned])
@on_ranks
def test_new_parameters_alone_in_a_pass_get_the_mean(backend, change):
    whole, rows = model_and_rows(backend)
    model = backend.prepare(copy.deepcopy(whole))
    for each, batch in ((whole, rows), (model, rows[backend.rank, None].to(backend.device))):
        torch.manual_seed(1)
        change(each)
        each(batch).square().mean().backward()
    assert_agree(backend.to_host(model[1].weight.grad), whole[1].weight.grad)


@on_ranks
def test_backward_averages_what_autograd_grad_gave(backend):
    whole, rows = model_and_rows(backend)
    model = backend.prepare(copy.deepcopy(whole))
    whole(rows).square().mean().backward()
    params, loss = list(model.parameters()), model(rows[backend.rank].to(backend.device)).square()
    torch.autograd.backward(params, torch.autograd.grad(loss.mean(), params))
    assert_agree(model[0].weight.grad.cpu(), whole[0].weight.grad)


@on_ranks
def test_a_step_that_is_left_alone_exchanges_nothing(backend):
    model = backend.prepare(nn.Linear(1, 1, bias=False))
    model.weight.grad = backend.full((1, 1), float(backend.rank))
    with without_averaging():
        torch.optim.SGD(model.parameters(), lr=0).step()
    assert model.weight.grad.item() == backend.rank
    torch.optim.SGD(model.parameters(), lr=0).step()
    assert model.weight.grad.item() == 0.5


@pytest.mark.parametrize("options", [{"shard_state": True}, {"accumulation_steps": 2}], ids=str)
@on_ranks
def test_one_rank_may_move_a_model_to_where_it_is(backend, options):
    whole, rows = model_and_rows(backend)
    model = backend.prepare(copy.deepcopy(whole))
    optimizer = ss.SGD(model.parameters(), lr=0.1, backend=backend, **options)
    whole(rows).square().mean().backward()
    model(rows[backend.rank].to(backend.device)).square().mean().backward()
    if backend.rank == 0:
        model.to(backend.device).float()
    assert_agree(model[0].weight.grad.double().cpu().float(), whole[0].weight.grad)
    optimizer.step()
    assert_agree(
        model[0].weight.detach().cpu(), whole[0].weight.detach() - 0.1 * whole[0].weight.grad
    )
