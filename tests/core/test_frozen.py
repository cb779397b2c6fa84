"""Frozen parameters' state takes no memory, and acts as if it did."""

import copy
import io
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import samestep as ss

OPTIMIZERS = {
    "AdamW": ss.AdamW,
    "Adagrad": partial(ss.Adagrad, initial_accumulator_value=0.1),
    "LAMB": ss.LAMB,
    "Muon": ss.Muon,
    "DGC": ss.DGCSGD,
    "port": lambda params, **kw: ss.port(torch.optim.Adamax)(params, **kw),
}


def build(cls=ss.AdamW, dtype=torch.float32, frozen=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 1, bias=False)).to(dtype)
    model[0].requires_grad_(not frozen)
    return model, cls(model.parameters(), lr=0.01)


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(3, 100, dtype=model[0].weight.dtype)).square().mean().backward()
        optimizer.step()


def share(optimizer):
    """The memory that its state takes, over what its shapes would."""
    tensors = [slot for state in optimizer.state.values() for slot in state.values()]
    storages = {
        slot.untyped_storage().data_ptr(): slot.untyped_storage().nbytes() for slot in tensors
    }
    return sum(storages.values()) / sum(slot.numel() * slot.element_size() for slot in tensors)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_takes_no_memory_until_it_trains(name, dtype, tmp_path):
    model, optimizer = build(OPTIMIZERS[name], dtype)
    assert share(optimizer) < 0.012
    train(model, optimizer)
    ss.save(tmp_path / "run", model=model, optimizer=optimizer)
    saved = through_a_file(optimizer.state_dict())
    for copied in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)), optimizer):
        assert share(copied) < 0.012
    model, optimizer = build(OPTIMIZERS[name], dtype)
    optimizer.load_state_dict(saved)
    ss.load(tmp_path / "run", model=model, optimizer=optimizer)
    assert share(optimizer) < 0.012

    # State that something else refers to stays as it was allocated.
    twin, whole = build(OPTIMIZERS[name], dtype, frozen=False)
    held = list(whole.state[twin[0].weight].values())
    twin[0].requires_grad_(False)
    train(twin, whole)
    assert all(a is b for a, b in zip(held, whole.state[twin[0].weight].values(), strict=True))
    for pair in ((model, optimizer), (twin, whole)):
        train(*pair)
        pair[0].requires_grad_(True)
        train(*pair)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert {type(slot) for slot in optimizer.state[model[0].weight].values()} == {torch.Tensor}


def test_freezing_later_casting_and_pruning():
    model, optimizer = build(frozen=False)
    model[0].requires_grad_(False)
    train(model, optimizer)
    assert share(optimizer) < 0.012
    train(model.double(), optimizer)
    assert share(optimizer) < 0.012
    optimizer.prune({model[0].weight: 0.5})
    assert share(optimizer) < 0.08  # a byte for each entry of the mask
    assert optimizer.state[model[0].weight]["mask"].sum() == 5000


def test_trained_state_loads_into_a_frozen_parameter():
    model, source = build(frozen=False)
    train(model, source)
    optimizer = build()[1]
    optimizer.load_state_dict(source.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], source.state_dict()["state"])


def in_inference_mode(tensor):
    with torch.inference_mode():
        tensor.to(torch.float32).reshape(-1)[5:].add_(1)


def through_two_views(tensor):
    early, late = tensor[1], tensor.t()
    late.add_(1)
    early.mul_(early + 1)


WRITES = [
    lambda slot: slot.add_(1).mul_(2),
    lambda slot: slot.zero_(),
    lambda slot: slot.copy_(torch.arange(100.0)),
    lambda slot: slot[3].copy_(torch.ones(100)),
    lambda slot: slot.__setitem__((slice(2), 3), 4),
    lambda slot: slot.__setitem__(slot < 1, 4),
    lambda slot: slot.data.add_(1),
    lambda slot: setattr(slot, "data", slot + 1),
    lambda slot: (setattr(slot, "data", slot.data.to("cpu")), slot.add_(1)),
    lambda slot: torch._foreach_add_([slot], 1),
    lambda slot: slot.view(-1)[::7].fill_(2),
    lambda slot: slot.contiguous().flatten().chunk(3)[1].add_(1),
    lambda slot: slot.to("cpu").detach().add_(1),
    lambda slot: slot.view(torch.int32).add_(1000),
    lambda slot: slot.numpy().fill(3),
    lambda slot: torch.add(slot, 1, out=slot),
    lambda slot: nn.init.constant_(slot, 2),
    lambda slot: slot.clone().add_(1),
    in_inference_mode,
    through_two_views,
]


@pytest.mark.parametrize("write", WRITES)
def test_writes_are_used_as_torch_uses_them(write):
    weights = []
    for library in (ss, torch.optim):
        model, optimizer = build(partial(library.Adagrad, initial_accumulator_value=0.5))
        held = optimizer.state[model[0].weight]["sum"]
        train(model, optimizer)
        write(held)
        train(model, optimizer)
        model[0].weight.grad = torch.ones(100, 100)
        optimizer.step()
        weights.append((model[0].weight, held))
    torch.testing.assert_close(*weights)


def test_reading_allocates_nothing():
    model, optimizer = build(OPTIMIZERS["Adagrad"])
    slot, expected = optimizer.state[model[0].weight]["sum"], torch.full((100, 100), 0.1)
    torch.testing.assert_close(slot, expected, rtol=0, atol=0)
    assert (slot.tolist(), repr(slot)) == (expected.tolist(), repr(expected))
    assert (slot.stride(), slot[2, 3].item()) == (expected.stride(), expected[2, 3].item())
    assert torch.equal(slot @ slot.t(), expected @ expected.t())
    assert share(optimizer) < 0.012


@pytest.mark.parametrize("carry", [lambda obj: obj, copy.deepcopy, through_a_file])
@pytest.mark.parametrize("foreach", [False, True])
def test_torch_goes_on_from_its_state_dict(carry, foreach):
    (model, ours), (twin, reference) = build(), build(torch.optim.AdamW)
    train(model, ours)
    train(twin, reference)
    theirs = torch.optim.AdamW(model.parameters())
    theirs.load_state_dict(carry(ours.state_dict()))
    theirs.param_groups[0]["foreach"] = foreach
    train(model.requires_grad_(True), theirs)
    train(twin.requires_grad_(True), reference)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_safetensors_takes_it():
    optimizer = build()[1]
    found = safetensors.torch.load(safetensors.torch.save(optimizer.state_dict()["state"][0]))
    assert torch.equal(found["exp_avg"], torch.zeros(100, 100))
    optimizer.preinitialize()
    assert share(optimizer) < 0.012


@pytest.mark.parametrize("first", [0.0, 0.1])
def test_large_state_keeps_its_parameters_layout(first):
    weight = torch.ones(64, 64, 3, 3).to(memory_format=torch.channels_last)
    optimizer = ss.Adagrad([weight], initial_accumulator_value=first)
    saved = through_a_file(optimizer.state_dict())["state"][0]["sum"]
    torch.testing.assert_close(saved, torch.full_like(weight, first), check_stride=True)
    assert torch.equal(optimizer.state[weight]["sum"][1::2, :, 1], saved[1::2, :, 1])
    assert share(optimizer) < 0.001
