"""Wrappers with state of their own resume exactly through `save` and `load`."""

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.checkpoint.format import writing
from samestep.checkpoint.format.saved_objects import SavedObject
from tests import lookaheads
from tests.support import assert_identical, take_steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both = pytest.mark.parametrize("kind", [ss.AdamW, torch.optim.AdamW], ids=["ours", "torch's"])


def build(wrap, kind=ss.AdamW, seed=0, order=1):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    return model, wrap(kind(list(model.parameters())[::order], lr=0.1 + seed))


def assert_resumes(path, wrap, kind, steps=4):
    source, target = build(wrap, kind), build(wrap, kind, seed=1)
    take_steps(source[1], range(steps))
    take_steps(target[1], range(20, 25))
    ss.save(path, *source)
    ss.load(path, *target)
    for _, optimizer in (source, target):
        optimizer.param_groups[0]["lr"] /= 2  # which must still reach the optimizer inside
        take_steps(optimizer, range(steps, 10))
    assert_identical(target[0].state_dict(), source[0].state_dict())


@both
@pytest.mark.parametrize("steps", [1, 4], ids=["before it averages", "after"])
@pytest.mark.parametrize("wrap", lookaheads.FORMS)
def test_a_resume_is_exact(tmp_path, wrap, kind, steps):
    assert_resumes(tmp_path, wrap, kind, steps)


def test_slow_weights_in_our_state_survive_the_state_dict_too():
    source, target = build(lookaheads.Inside), build(lookaheads.Inside, seed=1)
    take_steps(source[1], range(4))
    for ours, theirs in zip(target, source, strict=True):
        ours.load_state_dict(theirs.state_dict())
    for _, optimizer in (source, target):
        take_steps(optimizer, range(4, 10))
    assert_identical(target[0].state_dict(), source[0].state_dict())


@both
def test_one_inside_another(tmp_path, kind):
    assert_resumes(tmp_path, lambda inner: lookaheads.Nesting(lookaheads.Forgetful(inner)), kind)


def test_a_wrapper_on_one_side_only_is_refused_unless_asked_for(tmp_path):
    wrapped, bare = build(lookaheads.Nesting), build(lambda inner: inner, seed=1)
    take_steps(wrapped[1], range(4))
    ss.save(tmp_path, *wrapped)
    before = bare[0].state_dict()["0.weight"].clone()
    with pytest.raises(ss.CheckpointError, match=r"saved inside Nesting.*strict=False"):
        ss.load(tmp_path, *bare)
    assert_identical(bare[0].state_dict()["0.weight"], before)
    assert list(ss.load(tmp_path, *bare, strict=False)) == ["optimizer/Nesting"]
    assert_identical(*(side.state_dict()["state"] for side in (bare[1], wrapped[1].optimizer)))
    ss.save(tmp_path, *bare)
    with pytest.raises(ss.CheckpointError, match="no state for the Nesting"):
        ss.load(tmp_path, *wrapped)
    assert list(ss.load(tmp_path, *wrapped, strict=False)) == ["optimizer/Nesting"]


def test_the_released_form_of_a_wrapper_that_is_no_torch_optimizer(tmp_path):
    source, target = build(lookaheads.Listed), build(lookaheads.Listed, seed=1)
    take_steps(source[1], range(4))
    writing.write(
        tmp_path, {"optimizer": SavedObject("object", "Listed", source[1].state_dict())}, {}
    )
    ss.load(tmp_path, optimizer=target[1])
    assert_identical(target[1].slow, source[1].slow)


def test_state_by_position_is_not_given_to_other_parameters(tmp_path):
    ss.save(tmp_path, *build(lookaheads.Nesting))
    with pytest.raises(ss.CheckpointError, match="Nesting keeps its state by position"):
        ss.load(tmp_path, *build(lookaheads.Nesting, order=-1))


class Refusing:
    def state_dict(self):
        return {"fits": False}

    def load_state_dict(self, state):
        self.calls = getattr(self, "calls", 0) + 1
        assert self.calls > 1


@both
@pytest.mark.parametrize("wrap", lookaheads.FORMS)
def test_a_failed_load_leaves_a_wrapper_as_it_was(tmp_path, wrap, kind):
    source, target, twin = build(wrap, kind), build(wrap, kind, 1), build(wrap, kind, 1)
    take_steps(source[1], range(4))
    ss.save(tmp_path, *source, last=Refusing())
    for _, optimizer in (target, twin):
        take_steps(optimizer, range(2))
    with pytest.raises(ss.CheckpointError, match="The last in"):
        ss.load(tmp_path, *target, last=Refusing())
    for _, optimizer in (target, twin):
        take_steps(optimizer, range(5))
    assert_identical(target[0].state_dict(), twin[0].state_dict())
