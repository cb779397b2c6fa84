"""`set_masks` and `prune`. The conformance suite runs them with every optimizer and backend."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

import samestep as ss
from tests.support import assert_agree, assert_identical, state_of, take_steps


def layer(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Linear(10, 8).to(dtype)


def test_pruned_training_equals_torchs_own():
    ours, theirs = layer(), layer(torch.float64)
    optimizer = ss.AdamW(ours.parameters(), lr=0.05, max_grad_norm=0.1)
    optimizer.prune(0.7)
    torch_prune.l1_unstructured(theirs, "weight", 0.7)
    reference = torch.optim.AdamW(theirs.parameters(), lr=0.05)
    for inputs in torch.randn(5, 4, 10):
        ours(inputs).square().sum().backward()
        theirs(inputs.double()).square().sum().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        for stepper in (optimizer, reference):
            stepper.step()
            stepper.zero_grad()
    assert_agree([ours.weight, ours.bias], [theirs.weight_orig * theirs.weight_mask, theirs.bias])
    assert (ours.weight == 0).sum() == 56


def test_ties_keep_the_lower_index_and_pruned_elements_stay_pruned():
    weight = nn.Parameter(torch.tensor([5.0, 0.0, 1.0, -1.0, 1.0, 2.0]))
    optimizer = ss.SGD([("w", weight)], lr=0.1)

    def kept_at(level):
        optimizer.prune({"w": level})
        return optimizer.state[weight]["mask"].int().tolist()

    optimizer.set_masks({weight: [0, 1, 1, 1, 1, 1]})
    assert kept_at(1 / 6) == [0, 1, 1, 1, 1, 1]
    assert kept_at(1 / 2) == [0, 0, 1, 1, 0, 1]
    assert (kept_at(0), kept_at(1)) == ([1] * 6, [0] * 6)


def test_a_weight_that_grows_back_starts_from_zero_in_bf16_too():
    model = layer(torch.bfloat16)
    optimizer = ss.Adam(model.named_parameters(), lr=0.01)
    take_steps(optimizer, range(3))
    optimizer.prune(1)
    optimizer.prune(0)
    state = optimizer.state[model.weight]
    assert not any(state[name].any() for name in ("remainder", "exp_avg", "exp_avg_sq"))
    take_steps(optimizer, [3])
    assert model.weight.all()


@pytest.mark.parametrize(
    "make",
    [
        lambda params: ss.DGCSGD(params, 0.1, compress_ratio=0.1),
        lambda params: ss.SparsifiedSGD(params, 0.1, sparse_grad_size=8, selection="topk"),
        lambda params: ss.SparsifiedSGD(params, 0.1, sparse_grad_size=8, selection="random"),
        lambda params: ss.SparsifiedSGD(params, 0.1, sparse_grad_size=8, selection="block"),
    ],
    ids=["dgc", "topk", "random", "block"],
)
def test_compression_spends_nothing_on_pruned_elements(make):
    weight, mask = nn.Parameter(torch.ones(8, 10)), torch.arange(80).view(8, 10) % 5 == 0
    optimizer = make([weight])
    optimizer.set_masks({weight: mask})
    for _ in range(4):
        before = weight.detach().clone()
        weight.grad = torch.where(mask, 1.0, 100.0)
        optimizer.step()
        assert ((weight != before) & mask).sum() == 8
        assert not weight[~mask].any()


def test_masks_travel_in_the_state_dict():
    source, target = (ss.SGD(layer().parameters(), lr=0.1) for _ in range(2))
    source.prune(0.5)
    target.load_state_dict(source.state_dict())
    for optimizer in (source, target):
        take_steps(optimizer, [0])
    assert_identical(state_of(target), state_of(source))


GOOD = {"weight": torch.zeros(8, 10)}


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("set_masks", GOOD | {"bias": torch.ones(3)}, r"bias has shape \(3,\), not \(8,\)"),
        ("set_masks", GOOD | {"bias": torch.full((8,), 0.5)}, "only True and False"),
        ("set_masks", GOOD | {"wieght": None}, "exactly one of: weight, bias"),
        ("set_masks", {torch.ones(2): None}, "not in this optimizer"),
        ("set_masks", [torch.ones(8, 10)], "must map parameters"),
        ("prune", 90, "at most 1"),
        ("prune", float("nan"), "sparsity must be a number"),
    ],
)
def test_bad_input_changes_nothing(method, argument, message):
    optimizer = ss.Adam(layer().named_parameters())
    before = state_of(optimizer)
    with pytest.raises(ValueError, match=message):
        getattr(optimizer, method)(argument)
    assert_identical(state_of(optimizer), before)
