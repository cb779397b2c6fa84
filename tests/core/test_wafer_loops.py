"""strict on whole loops. tests/cerebras gives the same ones to the vendor's tracer."""

import itertools

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.backends.registry import create_backend
from tests.wafer_loops import LOADER, LOOPS, assert_verdict, refusal, train


@pytest.fixture
def strict():
    return create_backend("strict")


@pytest.mark.parametrize("name", LOOPS)
def test_it_refuses_what_a_wafer_would_get_wrong_and_xla_runs(strict, name):
    assert_verdict(name, refusal(strict, name))
    assert refusal(create_backend("strict", vendors=["xla"]), name) is None


def test_a_step_that_first_runs_with_a_later_batch(strict):
    count, evaluate = itertools.count(), strict.step(lambda model: model(torch.ones(2, 3)))
    with pytest.raises(ss.PortabilityError, match="would never run it"):
        train(strict, inside=lambda model: next(count) == 1 and evaluate(model))


def test_two_prepared_models_in_one_step(strict):
    teacher = strict.prepare(nn.Linear(3, 3)).requires_grad_(False)
    train(strict, call=lambda model, x: model(x) - teacher(x))


def test_a_loop_that_was_left_early_is_not_an_outer_one(strict):
    next(kept := strict.batches(LOADER))
    train(strict)
    del kept
