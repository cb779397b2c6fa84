"""Tensor factories, preinitialization and sparse state names."""

import pytest
import torch
from torch import nn

import samestep as ss


@pytest.mark.needs("numbers")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool], ids=str)
def test_factories(backend, dtype):
    made = [
        (backend.zeros((2, 3), dtype), torch.zeros(2, 3, dtype=dtype)),
        (backend.ones((), dtype), torch.ones((), dtype=dtype)),
        (backend.full((0, 2), 1, dtype), torch.ones(0, 2, dtype=dtype)),
        (backend.tensor([1, 0], dtype), torch.tensor([1, 0], dtype=dtype)),
    ]
    for tensor, expected in made:
        assert tensor.device.type == backend.device.type
        torch.testing.assert_close(backend.to_host(tensor), expected, rtol=0, atol=0)


def test_state_exists_before_the_first_step(backend):
    model = backend.prepare(nn.Linear(3, 3))
    optimizer = ss.Adam(model.parameters(), amsgrad=True, backend=backend)
    for param in model.parameters():
        state = optimizer.state[param]
        assert set(state) == {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
        assert all(tensor.device == param.device for tensor in state.values())
    assert optimizer.state_names_to_sparsify() == ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]


def test_prepare_keeps_tied_weights(backend):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    model = backend.prepare(model)
    assert model[1].weight is model[0].weight
    assert len(ss.SGD(model.named_parameters(), lr=0.1, backend=backend).state) == 1


@pytest.mark.needs("numbers")
def test_prepare_gives_every_rank_the_first_ranks_values(backend):
    model = nn.BatchNorm1d(2)
    for tensor in model.state_dict().values():
        tensor.fill_(backend.rank + 3)
    for name, tensor in backend.prepare(model).state_dict().items():
        assert (backend.to_host(tensor) == 3).all(), f"{name} is not rank 0's"
