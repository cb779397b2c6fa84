"""Replicas are made equal as they join an optimizer, and a difference later is an error."""

import pytest
import torch
from torch import nn

import samestep as ss
from tests.ranks.bodies import on_ranks
from tests.support import assert_identical


def own_values(backend, *shape):
    return backend.tensor(torch.randn(shape, generator=torch.Generator().manual_seed(backend.rank)))


def train(backend, model, optimizer, steps, before_step=lambda step: None):
    for step in range(steps):
        model(own_values(backend, 5, 4)).square().mean().backward()
        before_step(step)
        optimizer.step()
        optimizer.zero_grad()


def build(backend, cls=ss.SGD, width=4, **common):
    model = backend.prepare(nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4)))
    return model, cls(model.named_parameters(), lr=0.001, backend=backend, **common)


def on_host(backend, tensors):
    return [backend.to_host(tensor).clone() for tensor in tensors]


@on_ranks
def test_weights_that_join_later_get_rank_0s_values(backend):
    model = backend.prepare(nn.Sequential(nn.Linear(4, 4)))
    grown = torch.cat([model[0].weight.detach(), own_values(backend, 2, 4)])
    model[0].weight, model[0].bias = nn.Parameter(grown), None
    optimizer = ss.SparsifiedSGD(model.parameters(), lr=0.1, backend=backend)
    head = nn.Parameter(own_values(backend, 200, 100))
    optimizer.add_param_group({"params": head})
    first = [
        torch.randn(n, generator=torch.Generator().manual_seed(0)) for n in [(2, 4), (200, 100)]
    ]
    for weights in ([model[0].weight, head], optimizer.get_estimated_weights()):
        grown, added = on_host(backend, weights)
        assert_identical([grown[4:], added], first)


@on_ranks
def test_a_group_that_differs_is_refused_and_not_added(backend):
    _, optimizer = build(backend)
    with pytest.raises(ss.SetupError, match=r"lr of group 1 is 1 on rank 0 but 2 on rank 1"):
        optimizer.add_param_group(
            {"params": [("new", backend.zeros((1,)))], "lr": 1 + backend.rank}
        )
    assert len(optimizer.param_groups) == 1


def nudge(weight):
    weight[7, 1] = weight[7, 1] * 1.001


def swap(weight):
    weight[[0, 4000]] = weight[[4000, 0]]


def negate_two(weight):
    weight[0, :2] = -weight[0, :2]


@pytest.mark.parametrize("edit", [nudge, swap, negate_two])
@pytest.mark.parametrize("cls", [ss.SGD, ss.DGCSGD])
@on_ranks
def test_a_weight_that_differs_is_named_at_the_first_step(backend, cls, edit):
    model, optimizer = build(backend, cls, width=5000)
    (weight,) = on_host(backend, [model[0].weight])
    if backend.rank == 1:
        edit(weight)
    with backend.initializing():
        backend.assign(model[0].weight, weight)
    before = on_host(backend, model.parameters())
    for _ in range(2):
        with pytest.raises(
            ss.DivergenceError, match=r"rank 1 .* parameter 0\.weight of group 0\. "
        ):
            train(backend, model, optimizer, 1)
        if not backend.capabilities.eager:  # which can look only once the step has run
            return
        assert_identical(on_host(backend, model.parameters()), before)
    backend.prepare(model)
    train(backend, model, optimizer, 1)


@on_ranks
def test_a_rate_set_from_a_local_loss_is_found_within_100_steps(backend):
    model, optimizer = build(backend)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=10)
    with pytest.raises(ss.DivergenceError, match=r"step 101: lr of group 0 is 0\.001 .*0\.weight"):
        train(backend, model, optimizer, 110, lambda step: plateau.step(backend.rank or -step))


@on_ranks
def test_a_weight_put_into_a_group_by_hand_is_checked_at_once(backend):
    model, optimizer = build(backend)
    train(backend, model, optimizer, 2)
    optimizer.param_groups[0]["params"].append(nn.Parameter(own_values(backend, 3)))
    with pytest.raises(ss.DivergenceError, match=r"step 3: .* parameter 4 of group 0"):
        train(backend, model, optimizer, 1)


@on_ranks
def test_the_check_can_be_turned_off(backend):
    model, optimizer = build(backend, check_replicas=False)
    optimizer.param_groups[0]["lr"] = 0.1 * backend.rank
    before = on_host(backend, model.parameters())
    train(backend, model, optimizer, 1)
    assert torch.equal(backend.to_host(model[0].weight), before[0]) == (backend.rank == 0)


@on_ranks
def test_kfac_checks_for_an_optimizer_of_torchs(backend):
    model = backend.prepare(nn.Linear(4, 4))
    kfac = ss.KFAC(model, backend=backend)
    kfac.param_groups[0]["damping"] = 0.5 + backend.rank
    with pytest.raises(ss.DivergenceError, match=r"damping of group 0 is 0\.5 on rank 0"):
        train(backend, model, kfac, 1)


@on_ranks
def test_a_frozen_parameter_that_differs_is_only_warned_of(backend):
    model, optimizer = build(backend)
    model[1].bias.requires_grad_(False).add_(backend.rank)
    with pytest.warns(UserWarning, match=r"frozen parameter 1\.bias of group 0"):
        train(backend, model, optimizer, 1)
