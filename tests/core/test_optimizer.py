"""What the base class gives every optimizer."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import samestep as ss
from tests.support import assert_agree, assert_identical, parameters, state_of, take_steps

NAN = float("nan")


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("SGD", {"lr": -1}, "lr"),
        ("SGD", {"lr": NAN}, "lr"),
        ("SGD", {"lr": "0.1"}, "lr"),
        ("SGD", {"lr": lambda step: step - 1}, "schedule"),
        ("SGD", {"lr": 1, "momentum": -0.1}, "momentum"),
        ("SGD", {"lr": 1, "dampening": NAN}, "dampening"),
        ("SGD", {"lr": 1, "nesterov": True}, "nesterov"),
        ("SGD", {"lr": 1, "accumulation_steps": 0}, "accumulation_steps"),
        ("SGD", {"lr": 1, "max_grad_norm": 0}, "max_grad_norm"),
        ("SGD", {"lr": 1, "backend": "tpu"}, "Choose from: cpu"),
        ("Adam", {"betas": (0.9, 1.0)}, r"betas\[1\]"),
        ("Adam", {"betas": 0.9}, "betas"),
        ("Adam", {"differentiable": True}, "torch.optim"),
        ("AdamW", {"eps": -1}, "eps"),
        ("LARS", {"lr": 0}, "lr"),
        ("LARS", {"lr": 1, "eta": 0}, "eta"),
        ("SignSGD", {"lr": 1, "weight_decay": -1}, "weight_decay"),
    ],
)
def test_invalid_arguments_are_named(name, options, named):
    with pytest.raises(ValueError, match=named):
        getattr(ss, name)(parameters(), **options)


@pytest.mark.parametrize(
    "group", [{"params": parameters(), "momentum": -1}, {"params": [torch.zeros(2) * 1j]}]
)
def test_a_refused_group_is_not_added(group):
    optimizer = ss.SGD(parameters(), lr=0.1)
    with pytest.raises(ValueError, match=r"momentum|Complex"):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1


def test_a_group_that_lists_a_parameter_twice_is_refused():
    weight, other = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    for twice in ([weight, weight], iter([("embedding", weight), ("head", weight)])):
        with pytest.raises(ValueError, match="lists one parameter twice"):
            ss.SGD(twice, lr=0.25)
    optimizer = ss.SGD([("embedding", weight)], lr=0.25)
    with pytest.raises(ValueError, match="lists one parameter twice"):
        optimizer.add_param_group({"params": [("a", other), ("b", other)]})
    assert [group["param_names"] for group in optimizer.param_groups] == [["embedding"]]
    weight.grad = torch.ones(2)
    optimizer.step()
    optimizer.param_groups[0]["params"].append(weight)
    with pytest.raises(ValueError, match="lists one parameter twice"):
        optimizer.step()
    assert weight.tolist() == [0.75, 0.75]


def test_a_closure_runs_with_autograd():
    weight = nn.Parameter(torch.tensor(3.0))

    def closure():
        loss = weight**2
        loss.backward()
        return loss

    with torch.no_grad():
        assert ss.SGD([weight], lr=0.25).step(closure) == 9
    assert weight == 1.5


def test_a_sparse_gradient_is_refused_before_any_change():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1))
    optimizer = ss.Adam(reversed(list(model.parameters())))
    model(torch.tensor([1])).sum().backward()
    before = state_of(optimizer)
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_identical(state_of(optimizer), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_survive_low_precision(dtype):
    weight = nn.Parameter(torch.ones(3, dtype=dtype))
    optimizer = ss.AdamW([weight], lr=1e-3, weight_decay=0)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    state = optimizer.state[weight]
    assert (weight.dtype, state["exp_avg"].dtype) == (dtype, torch.float32)
    assert_identical(weight.detach(), torch.full((3,), 0.9, dtype=dtype))
    assert_agree(weight.float() + state["remainder"], torch.full((3,), 0.9))


def test_state_follows_a_model_that_is_cast_later():
    model = nn.Linear(2, 2)
    optimizer = ss.Adam(model.parameters())
    take_steps(optimizer, [0])
    model.double()
    take_steps(optimizer, [1])
    assert optimizer.state[model.weight]["exp_avg"].dtype == torch.float64
    assert optimizer.state[model.weight]["step"] == 2


def test_state_that_a_user_clears_starts_again():
    used, fresh = ss.Adam(parameters()), ss.Adam(parameters())
    take_steps(used, range(2))
    used.state.clear()
    for old, new in zip(
        used.param_groups[0]["params"], fresh.param_groups[0]["params"], strict=True
    ):
        new.data.copy_(old)
    for optimizer in (used, fresh):
        take_steps(optimizer, [2])
    assert_identical(state_of(used), state_of(fresh))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_alone(clone):
    original = ss.AdamW(parameters(), lr=ss.schedules.cosine(0.1, 10), max_grad_norm=1.0)
    take_steps(original, range(2))
    copied = clone(original)
    for optimizer in (original, copied):
        take_steps(optimizer, range(2, 4))
    assert_identical(state_of(copied), state_of(original))


def test_a_skipped_step_changes_nothing_and_says_so():
    params = parameters()
    optimizer = ss.Adam(params, lr=ss.schedules.warmup(0.1, 10), skip_nonfinite=True)
    take_steps(optimizer, [0])
    before = state_of(optimizer), optimizer.param_groups[0]["lr"]
    assert not optimizer.step_skipped
    params[2].grad[0] = math.inf
    optimizer.step()
    assert optimizer.step_skipped
    assert_identical((state_of(optimizer), optimizer.param_groups[0]["lr"]), before)
    take_steps(optimizer, [1])
    assert not optimizer.step_skipped


class Delay(ss.Optimizer):
    """Its slots take each other's old values, and the weight's."""

    def __init__(self, params):
        super().__init__(params, {})

    def slots(self, param, group):
        return [ss.Slot("last", initial=-1), ss.Slot("older", initial="weight")]

    @staticmethod
    def rule(weight, grad, state, options):
        return weight + 1, {"last": weight, "older": state["last"]}


def test_a_rules_results_are_committed_together():
    weight = nn.Parameter(torch.tensor([5.0]))
    optimizer = Delay([weight])
    assert optimizer.state[weight]["older"] == 5
    take_steps(optimizer, [0])
    assert (weight, optimizer.state[weight]["last"], optimizer.state[weight]["older"]) == (6, 5, -1)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda w: (w, {"undeclared": w}), "does not declare"),
        (lambda w: (w, {"last": w.sum()}), "with shape"),
        (lambda w: (w.sum(), {}), "turned a weight"),
    ],
)
def test_a_faulty_rule_is_explained(result, message):
    class Faulty(Delay):
        rule = staticmethod(lambda weight, grad, state, options: result(weight))

    with pytest.raises(RuntimeError, match=message):
        take_steps(Faulty([nn.Parameter(torch.ones(2))]), [0])
