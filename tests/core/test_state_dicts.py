import copy

import pytest
import torch
from torch import nn

import samestep as ss
from tests.support import assert_identical, parameters, state_of, take_steps


def test_loading_is_exact_and_in_place():
    def make():
        return ss.AdamW(parameters(dtype=torch.bfloat16), lr=ss.schedules.cosine(0.1, 9))

    source, target = make(), make()
    take_steps(source, range(3))
    for (ours, state), theirs in zip(source.state.items(), target.state, strict=True):
        state["step"].fill_(1001)
        theirs.data.copy_(ours)
    tensors = [id(tensor) for state in target.state.values() for tensor in state.values()]
    target.load_state_dict(source.state_dict())
    assert tensors == [id(tensor) for state in target.state.values() for tensor in state.values()]
    for optimizer in (source, target):
        take_steps(optimizer, range(3, 5))
    assert_identical(state_of(target), state_of(source))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_state_is_matched_by_name(prefix):
    first, second = (nn.Parameter(torch.zeros(2)) for _ in range(2))
    source = ss.SGD([(prefix + "a", first), (prefix + "b", second)], lr=0.1, momentum=0.9)
    take_steps(source, [0])
    target = ss.SGD([("b", second), ("a", first)], lr=0.1, momentum=0.9)
    target.load_state_dict(source.state_dict())
    assert_identical(target.state[first], source.state[first])


def stepped(optimizer):
    take_steps(optimizer, [0])
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: stepped(ss.Adam(parameters())), "state of Adam, which AdamW cannot"),
        (lambda: torch.optim.SGD(parameters(), lr=1).state_dict(), "another optimizer's"),
        (lambda: stepped(ss.AdamW(parameters()[:2])), "2 parameters in the state"),
        (lambda: stepped(ss.AdamW(parameters()[::-1])), "has shape"),
        (lambda: nn.Linear(1, 1).state_dict(), "keys 'state' and 'param_groups'"),
    ],
)
def test_a_refused_state_changes_nothing(saved, message):
    optimizer = ss.AdamW(parameters(), lr=0.5)
    take_steps(optimizer, [7])
    before = state_of(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved())
    assert_identical(state_of(optimizer), before[0])
    assert optimizer.state_dict()["param_groups"] == before[1]


def test_an_optimizer_without_names_keeps_those_that_it_loads():
    model = torch.nn.Linear(2, 2)
    saved = ss.SGD(model.named_parameters(), lr=0.1).state_dict()
    optimizer = ss.SGD(model.parameters(), lr=0.1)
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]
    assert optimizer.param_groups[0]["param_names"] is not saved["param_groups"][0]["param_names"]
