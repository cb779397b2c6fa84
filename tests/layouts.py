"""Parameters that take every path through an eager device: joined, whole, sliced and odd."""

import torch
from torch import nn

import samestep as ss
from tests.support import assert_agree, set_gradients

OPTIONS = {"SGD": {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}, "AdamW": {}}


def awkward_parameters(dtype=torch.float32):
    torch.manual_seed(0)
    small = [torch.randn(shape) for shape in [(), (), (1,), (0, 3), (3, 2), (5,), (3, 2)]]
    large = [torch.randn(17_000 + extra) for extra in range(9)] + [torch.randn(3, 200_001)]
    channels_last = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    values = [value.to(dtype) for value in (*small, *large, channels_last, torch.randn(6, 4))]
    return [nn.Parameter(value) for value in (*values[:-1], values[-1][:, ::2])]


def assert_follows_torch(name, fused):
    ours, theirs = awkward_parameters(), awkward_parameters(torch.float64)
    optimizers = [
        getattr(ss, name)(ours, lr=0.05, fused=fused, **OPTIONS[name]),
        getattr(torch.optim, name)(theirs, lr=0.05, **OPTIONS[name]),
    ]
    # Some wake late and some miss a step, so their counts differ from their neighbours'.
    for step, absent in enumerate([{4, 8}, set(), {0, 9}, set(), set()]):
        for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
            set_gradients(params, step)
            for place in absent:
                params[place].grad = None
            optimizer.param_groups[0]["lr"] *= 0.9
            optimizer.step()
    assert_agree(ours, theirs)
