"""Ours stand where torch's stand: with their arguments, under wrappers, and in any mode."""

import copy
import inspect

import pytest
import torch
from torch import nn

import samestep as ss
from tests.support import assert_agree, assert_identical, parameters, state_of, take_steps

NAMESAKES = [
    n for n in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Muon") if hasattr(torch.optim, n)
]


@pytest.mark.parametrize("name", NAMESAKES)
def test_it_takes_torchs_arguments_with_torchs_defaults(name):
    _, *theirs = inspect.signature(getattr(torch.optim, name)).parameters.values()
    positional = [arg.default for arg in theirs if arg.kind is arg.POSITIONAL_OR_KEYWORD]
    kind, defaults = getattr(ss, name), {arg.name: arg.default for arg in theirs}
    plain = kind(parameters()).defaults
    assert (
        plain == kind(parameters(), *positional).defaults == kind(parameters(), **defaults).defaults
    )
    assert {key: plain[key] for key in defaults if key in plain}.items() <= defaults.items()
    for switch in defaults.keys() & {"foreach", "capturable", "differentiable", "fused"}:
        assert kind(parameters(), **{switch: False}).defaults == plain
    if "differentiable" in defaults:
        with pytest.raises(ValueError, match=r"differentiable=True.*Use torch\.optim"):
            kind(parameters(), differentiable=True)
        with pytest.raises(ValueError, match="differentiable=True"):
            kind([{"params": parameters(), "differentiable": True}])


class Lookahead:
    """Keeps its slow weights and a count in the inner optimizer's state, as timm's does."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        inner.defaults["lookahead_step"] = self.param_groups[0]["lookahead_step"] = 0

    def step(self):
        self.inner.step()
        (group,) = self.inner.param_groups
        group["lookahead_step"] += 1
        for param in group["params"][::2] if group["lookahead_step"] % 2 == 0 else ():
            state = self.inner.state[param]
            state["slow"] = state.get("slow", param.data).lerp(param.data, 0.5)
            state["visits"] = state.get("visits", 0) + 1
            param.data.copy_(state["slow"])


def test_a_wrapper_keeps_its_own_state_beside_ours():
    theirs, ours = (Lookahead(kind(parameters(), 0.1)) for kind in (torch.optim.Adam, ss.Adam))
    take_steps(theirs, range(8))
    take_steps(ours, range(5))
    resumed = Lookahead(ss.Adam(ours.param_groups[0]["params"]))
    resumed.inner.load_state_dict(copy.deepcopy(ours.inner.state_dict()))
    take_steps(resumed, range(5, 8))
    assert_agree(resumed.param_groups[0]["params"], theirs.param_groups[0]["params"])
    assert [state.get("visits") for state in resumed.inner.state.values()] == [4, None, 4, None]


def test_foreign_state_that_it_has_no_use_for_is_named():
    theirs = torch.optim.Adam(parameters(), amsgrad=True)
    take_steps(theirs, [0])
    theirs.param_groups[0]["amsgrad"] = False
    with pytest.warns(UserWarning, match="max_exp_avg_sq, which Adam keeps but has no use for"):
        ss.Adam(parameters()).load_state_dict(theirs.state_dict())


def test_a_compiled_step_compiles_only_at_first():
    from torch._dynamo.utils import counters

    ours, theirs = ss.AdamW(parameters(), 0.1), torch.optim.AdamW(parameters(), 0.1)
    ours.step, frames = torch.compile(ours.step, backend="eager"), []
    for seed in range(6):
        take_steps(ours, [seed])
        frames.append(counters["frames"]["total"])
    take_steps(theirs, range(6))
    assert frames[1] == frames[-1]
    assert_agree(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])


@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu"), torch.inference_mode])
@pytest.mark.parametrize("kind", [ss.Muon, ss.AdamW, ss.DGCSGD])
def test_the_loops_mode_does_not_reach_the_step(kind, mode):
    plain, params = kind(parameters(), lr=0.1), parameters()
    take_steps(plain, range(3))
    with mode():
        inside = kind(params, lr=0.1)
        take_steps(inside, [0])
        inside.load_state_dict(copy.deepcopy(inside.state_dict()))
        take_steps(inside, [1])
    take_steps(inside, [2])
    assert_identical(state_of(inside), state_of(plain))


@pytest.mark.parametrize("shape", [(4, 8, 6), (4, 3, 5), (2, 6, 2, 2), (4, 5)])
def test_muon_takes_a_step_for_each_matrix_of_a_stack(shape):
    (stack,) = parameters(shapes={"stack": shape})
    apart = [nn.Parameter(matrix.clone()) for matrix in stack.data]
    together, each = ss.Muon([{"params": stack, "batch_dims": 1}], 0.1), ss.Muon(apart, 0.1)
    for seed in range(2):
        take_steps(together, [seed])
        for matrix, grad in zip(apart, stack.grad, strict=True):
            matrix.grad = grad
        each.step()
    assert_agree(stack, torch.stack(apart))


@pytest.mark.parametrize("kind", [ss.LARS, ss.LAMB, ss.Muon])
@pytest.mark.parametrize("pieces", [range(1), range(2)])
def test_weights_flattened_behind_its_back_are_refused(kind, pieces):
    optimizer = kind([{"params": parameters()}, {"params": parameters(1)}], lr=0.1)
    flat = optimizer.param_groups[0]["params"] = [nn.Parameter(torch.ones(7)) for _ in pieces]
    for attempt in (optimizer.state_dict, *[lambda: take_steps(optimizer, [0])] * 2):
        with pytest.raises(ValueError, match=r"replaced by flat vectors.*fully_shard"):
            attempt()
    assert flat[0].tolist() == [1] * 7
