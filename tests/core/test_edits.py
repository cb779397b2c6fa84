"""Changes between steps that the sequences in test_user_moves.py cannot compare with torch."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import samestep as ss
from tests.support import assert_agree, assert_identical, parameters, state_of, take_steps


def two_schedules():
    """Both give 0.1 now, and part after the first update."""
    first, second = (nn.Parameter(torch.zeros(1)) for _ in range(2))
    groups = [
        {"params": [first], "lr": ss.schedules.step_decay(0.1, [1], gamma=0.5)},
        {"params": [second], "lr": ss.schedules.step_decay(0.1, [1], gamma=2)},
    ]
    first.grad, second.grad = -torch.ones(1), -torch.ones(1)
    return first, second, ss.SGD(groups)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda groups: groups[::-1], [0.15, 0.3]),
        (lambda groups: groups[1:], [0, 0.3]),
        (lambda groups: [dict(group) for group in groups[::-1]], [0.15, 0.3]),
    ],
    ids=["reversed", "popped", "copied"],
)
def test_a_schedule_stays_with_its_group(edit, expected):
    first, second, optimizer = two_schedules()
    optimizer.param_groups[:] = edit(optimizer.param_groups)
    optimizer.step()
    optimizer.step()
    assert [first.item(), second.item()] == pytest.approx(expected)


def test_parameters_that_were_replaced_before_any_step_leave_no_state():
    optimizer = ss.Adam(parameters())
    optimizer.param_groups[0]["params"] = new = parameters(1)[:2]
    assert list(optimizer.state_dict()["state"]) == [0, 1]
    assert list(map(id, optimizer.state)) == list(map(id, new))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("factor", [0, 1 / 3, -0.01, 1e-6])
def test_an_overwritten_weight_owes_nothing_to_its_old_remainder(dtype, factor):
    (weight,) = parameters(shapes={"w": (500,)}, dtype=dtype)
    optimizer = ss.SGD([weight], lr=0.1)
    take_steps(optimizer, range(3))
    expected = weight.data.mul_(factor).clone()
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert_identical(weight.data, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_true_remainder_is_kept(dtype):
    exact = torch.cat([torch.randn(2000) * 10.0**power for power in range(-9, 4)])
    ties = 1 + torch.finfo(dtype).eps * torch.tensor([0.5, 1.5, -0.25])
    exact = torch.cat([exact, ties])
    weight = nn.Parameter(exact.to(dtype))
    optimizer = ss.SGD([weight], lr=0)
    optimizer.state[weight]["remainder"].copy_(exact - weight.data.float())
    take_steps(optimizer, [0])
    assert_identical(weight.data.float() + optimizer.state[weight]["remainder"], exact)


def test_a_weight_may_be_resized_until_its_state_is_in_use():
    weight = nn.Parameter(torch.zeros(2, 3))
    optimizer = ss.Adam([weight], lr=1)
    weight.data = torch.zeros(4, 3)
    take_steps(optimizer, [0])
    assert_agree(weight.data, -weight.grad.sign())

    weight.data, weight.grad = torch.zeros(5, 3), None
    with pytest.raises(RuntimeError, match=r"shape \(5, 3\).*exp_avg.*del optimizer.state"):
        take_steps(optimizer, [1])
    assert not weight.any()
    del optimizer.state[weight]
    optimizer.step()
    assert_agree(weight.data, -weight.grad.sign())


@pytest.mark.parametrize("before_first_step", [False, True])
def test_a_cast_that_swaps_tensors(before_first_step):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        ours = nn.Linear(3, 2)
        theirs = copy.deepcopy(ours)
        for model, cls in ((ours, ss.SGD), (theirs, torch.optim.SGD)):
            optimizer = cls(model.parameters(), lr=0.1)
            take_steps(optimizer, [] if before_first_step else [0])
            model.double()
            take_steps(optimizer, [1])
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_agree(ours.state_dict(), theirs.state_dict())


def test_the_count_stops_before_it_overflows():
    theirs = torch.optim.Adam(parameters(dtype=torch.float64), lr=0.1)
    take_steps(theirs, [0])
    for state in theirs.state.values():
        state["step"] = torch.tensor(2.0**31 - 2, dtype=torch.float64)
    ours = ss.Adam(copy.deepcopy(theirs.param_groups[0]["params"]))
    ours.load_state_dict(theirs.state_dict())
    for optimizer in (ours, theirs):
        take_steps(optimizer, range(1, 4))
    assert_agree(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])
    assert ours.state_dict()["samestep"]["updates"] == 2**31 - 2


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e19), (torch.float64, 1e200)])
def test_large_finite_gradients_are_not_skipped(eager, dtype, size):
    backend = ss.Backend()
    backend.capabilities = ss.backends.Capabilities(eager=eager)
    weight = nn.Parameter(torch.zeros(8, dtype=dtype))
    optimizer = ss.SGD([weight], lr=1 / size, skip_nonfinite=True, backend=backend)
    weight.grad = torch.full_like(weight, -size)
    for poison in (None, math.inf, math.nan):
        weight.grad[0] = poison or -size
        optimizer.step()
        assert optimizer.step_skipped == (poison is not None)
        assert_agree(weight.data, torch.ones(8))


class WithAttributes(ss.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.step_size, self._planned, self._optimizer_kind = 1, 2, 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
def test_a_copy_keeps_a_subclasss_attributes(clone):
    optimizer = WithAttributes(parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # which sets `step` on the instance
    copied = clone(optimizer)
    assert (copied.step_size, copied._planned, copied._optimizer_kind) == (1, 2, 3)
    before = state_of(optimizer)
    take_steps(copied, [0])
    assert_identical(state_of(optimizer), before)


def test_a_state_dict_may_be_loaded_into_the_tensors_that_it_holds():
    first, second = parameters(shapes={"a": (2,), "b": (2,)})
    optimizer = ss.SGD([first, second], momentum=0.9)
    take_steps(optimizer, [0])
    saved = optimizer.state_dict()
    optimizer.param_groups[0]["params"].reverse()
    optimizer.load_state_dict(saved)
    assert_identical(optimizer.state[first]["momentum_buffer"], second.grad)
    assert_identical(optimizer.state[second]["momentum_buffer"], first.grad)


def test_a_parameter_cannot_join_twice():
    params = parameters()
    with pytest.raises(ValueError, match="more than one parameter group"):
        ss.SGD([{"params": params}, {"params": params[:1]}])
    optimizer = ss.SGD([{"params": params[:1]}, {"params": params[1:]}])
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": params[-1]})
    optimizer.add_param_group(optimizer.param_groups.pop(0))
    assert len(optimizer.param_groups) == 2


def test_adding_a_group_looks_at_no_other():
    asked = []

    class Counting(ss.SGD):
        def slots(self, param, group):
            asked.append(param)
            return super().slots(param, group)

    optimizer = Counting(parameters())
    asked.clear()
    optimizer.add_param_group({"params": parameters()[:1]})
    assert len(asked) == 1


def test_autograd_notices_a_step_between_forward_and_backward():
    params = parameters()
    optimizer, loss = ss.SGD(params), params[0].square().sum()
    take_steps(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
