"""A port and its scheduler lower, with all their state carried."""

from functools import partial

import pytest
import torch
from torch import nn

import samestep as ss
from benchmarks import porting
from tests.porting import specimens


def test_the_state_is_carried_and_the_table_is_an_input(tracer):
    ((carried, constant, frozen),) = tracer.run(lowered)
    names = {name.rpartition(".")[2] for name in carried}
    assert {"step", "exp_avg", "exp_avg_sq", "mu_product", "updates"} <= names
    assert any("option_table" in name for name in constant | carried) and not frozen


@pytest.mark.parametrize(
    "cls", [specimens.OtherSideFails, specimens.IndexesByTheCount, specimens.LateState]
)
def test_a_check_a_table_and_a_clone_of_a_weight_lower(tracer, cls):
    assert tracer.run(verdict, cls) == [porting.PASSED]


def verdict(backend, cls):
    return porting.on_cerebras(cls, porting.SHAPES, backend)


def lowered(backend):
    model = backend.prepare(nn.Linear(4, 3))
    optimizer = ss.port(torch.optim.NAdam)(model.named_parameters(), backend=backend)
    scheduler = ss.port_scheduler(torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10), 10)

    @backend.step
    def step(x):
        loss = model(x).float().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        return loss

    for (x,) in backend.batches(partial(list, [(torch.ones(2, 4),)]), steps=1):
        backend.on_host(print, step(x))
    return backend.lowering.carried, backend.lowering.constant, backend.lowering.frozen
