import math

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.optimizers.schedules import cosine, step_decay, warmup


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        (warmup(0.4, 4), lambda t: 0.1 * min(t + 1, 4)),
        (cosine(1.0, 6, 0.2), lambda t: 0.6 + 0.4 * math.cos(math.pi * min(t, 6) / 6)),
        (step_decay(1.0, [2, 5], 0.5), lambda t: 0.5 ** ((t >= 2) + (t >= 5))),
        (warmup(step_decay(1.0, [3]), 2), lambda t: [0.5, 1, 1, 0.1][min(t, 3)]),
        (lambda step: 0.25, lambda t: 0.25),
    ],
)
def test_the_device_applies_the_lr_that_loggers_see(schedule, formula):
    weight = nn.Parameter(torch.zeros(()))
    optimizer = ss.SGD([weight], lr=schedule)
    weight.grad = torch.tensor(-1.0)
    for step in range(9):
        shown = optimizer.param_groups[0]["lr"]
        weight.data.zero_()
        optimizer.step()
        assert type(shown) is float
        assert (shown, weight.item()) == pytest.approx((formula(step), formula(step)), rel=1e-6)


def test_a_schedule_and_a_torch_scheduler_cannot_both_set_the_lr():
    optimizer = ss.SGD([nn.Parameter(torch.zeros(1))], lr=cosine(1.0, 5))
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
    with pytest.raises(RuntimeError, match="not both"):
        optimizer.step()


@pytest.mark.parametrize(
    "make", [lambda: warmup(0.1, 0), lambda: cosine(-1, 5), lambda: step_decay(1, [1.5])]
)
def test_invalid_schedules(make):
    with pytest.raises(ValueError, match="must be"):
        make()
