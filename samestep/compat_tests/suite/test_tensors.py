"""Tensor factories, preinitialization and sparse state names."""

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.compat_tests.suite.judging import assert_identical


@pytest.mark.needs("numbers")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool"])
def test_factories(backend, dtype):
    dtype = getattr(torch, dtype)
    made = [
        (backend.zeros((2, 3), dtype), torch.zeros(2, 3, dtype=dtype)),
        (backend.ones((), dtype), torch.ones((), dtype=dtype)),
        (backend.full((0, 2), 1, dtype), torch.ones(0, 2, dtype=dtype)),
        (backend.tensor([1, 0], dtype), torch.tensor([1, 0], dtype=dtype)),
    ]
    for tensor, expected in made:
        assert tensor.device.type == backend.device.type
        torch.testing.assert_close(backend.to_host(tensor), expected, rtol=0, atol=0)


@pytest.mark.needs("numbers")
def test_tensor_makes_a_copy(backend):
    source = torch.ones(2)
    made = backend.tensor(source)
    source.zero_()
    assert backend.to_host(made).tolist() == [1, 1], "The tensor shares memory with its source"


@pytest.mark.needs("numbers")
def test_scalars(backend):
    values = [0.0, 1.0, 1.0, 0.1, 1e-30]
    found = [backend.to_host(scalar) for scalar in backend.scalars(values, torch.float32)]
    torch.testing.assert_close(found, list(torch.tensor(values)), rtol=0, atol=0)


class Assorted(ss.Optimizer):
    """One slot of each kind."""

    def slots(self, param, group):
        yield ss.Slot("moment")
        yield ss.Slot("scale", initial=0.1, sparse=False)
        yield ss.Slot("average", initial="weight")
        yield ss.Slot("factor", shape=(3, 3), initial=2)  # the weight's shape, but by chance
        yield ss.Slot("count", shape=(), dtype=torch.int32, initial=1001)


def assorted(backend, common):
    model = nn.Linear(3, 3, bias=False, dtype=torch.bfloat16)
    nn.init.constant_(model.weight, 1.5)
    model = backend.prepare(model)
    return Assorted(model.parameters(), {"lr": 0.1}, backend=backend, **common), model.weight


def test_only_state_that_follows_the_weight_is_sparse(backend, common):
    names = assorted(backend, common)[0].state_names_to_sparsify()
    assert names == ["moment", "average", "remainder"], f"Masks would sparsify {names}"


@pytest.mark.needs("numbers")
def test_state_starts_as_declared(backend, common):
    optimizer, weight = assorted(backend, common)
    found = {name: backend.to_host(tensor) for name, tensor in optimizer.state[weight].items()}
    fills = {"moment": 0.0, "scale": 0.1, "average": 1.5, "factor": 2.0, "remainder": 0.0}
    expected = {name: torch.full((3, 3), value) for name, value in fills.items()}
    expected |= {"step": torch.tensor(0).int(), "count": torch.tensor(1001).int()}
    assert_identical(found, expected, "Wrong first value")


@pytest.mark.needs("numbers")
def test_preinitialize_keeps_assigned_state(backend, common):
    optimizer, weight = assorted(backend, common)
    moment, value = optimizer.state[weight]["moment"], torch.arange(9.0).view(3, 3) / 7
    with backend.initializing():
        backend.assign(moment, value)
    optimizer.preinitialize()
    assert optimizer.state[weight]["moment"] is moment, "preinitialize() replaced a tensor"
    torch.testing.assert_close(backend.to_host(moment), value, rtol=0, atol=0)


def test_state_exists_before_the_first_step(backend, common):
    model = backend.prepare(nn.Linear(3, 3))
    optimizer = ss.Adam(model.parameters(), amsgrad=True, backend=backend, **common)
    for param in model.parameters():
        state = optimizer.state[param]
        assert set(state) == {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
        assert all(t.device == param.device for t in state.values()), "State is not on the device"
    assert optimizer.state_names_to_sparsify() == ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]


def test_prepare_keeps_tied_weights(backend, common):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    model = backend.prepare(model)
    assert model[1].weight is model[0].weight, "prepare() untied a weight"
    assert len(ss.SGD(model.named_parameters(), lr=0.1, backend=backend, **common).state) == 1


@pytest.mark.needs("numbers")
def test_prepare_gives_every_rank_the_first_ranks_values(backend):
    model = nn.BatchNorm1d(2)
    for tensor in model.state_dict().values():
        tensor.fill_(backend.rank + 3)
    for name, tensor in backend.prepare(model).state_dict().items():
        assert (backend.to_host(tensor) == 3).all(), f"{name} is not rank 0's"
