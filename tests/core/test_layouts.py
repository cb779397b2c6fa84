"""Joined and sliced tensors give torch's results, and users' parameters stay ordinary."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn

import samestep as ss
from tests.layouts import assert_follows_torch
from tests.support import assert_identical, take_steps


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_every_layout_follows_torch(name):
    assert_follows_torch(name, fused=False)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_parameters_keep_behaving(set_to_none):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 3), nn.Linear(3, 3))
    start = copy.deepcopy(model.state_dict())

    def train():
        for _ in range(2):
            model(torch.ones(1, 2, 2, 2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return copy.deepcopy(model.state_dict())

    optimizer = ss.SGD(model.parameters(), lr=0.1)
    trained, file = train(), io.BytesIO()
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())
    torch.save(model, file)
    assert_identical(
        torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict(), trained
    )
    assert_identical(safetensors.torch.load(safetensors.torch.save(model.state_dict())), trained)
    model.load_state_dict(start)
    assert_identical(train(), trained)
    for name, param in model.named_parameters():
        param.data = start[name].clone()
    assert_identical(train(), trained)


def test_autograd_notices_a_step_between_forward_and_backward():
    weight = nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    take_steps(ss.SGD([weight], lr=0.1), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("rows", [1, 85, 1365, 20_000])
def test_the_norm_of_an_embedding_is_exact(rows):
    torch.manual_seed(0)
    embedding = torch.randn(rows, 768) * torch.rand(rows, 1) ** 8
    exact = embedding.double().square().sum().sqrt().item()
    assert ss.optimizers.norm(embedding).item() == pytest.approx(exact, rel=2e-6)
