"""`backward()` leaves the right gradients, and `step()` does not modify them."""

from dataclasses import replace

import pytest

from samestep.compat_tests.suite.judging import assert_agrees, assert_identical
from samestep.compat_tests.trials.observing import observe

pytestmark = pytest.mark.needs("numbers")


def test_after_backward(ranks, trial):
    for rank, observed in enumerate(ranks.once(observe, trial)):
        for number, step in enumerate(observed.steps):
            if trial.subject.own_exchange:
                whose, expected = "its own", trial.gradients(number, rank)
            else:
                whose, expected = "the mean", trial.mean_gradients(number)
            for name, grad in expected.items():
                what = f"Rank {rank}'s gradient of {name}, which should be {whose},"
                found = step.grads_before[name]
                assert_agrees(found, grad.double(), found.dtype, what)


@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "guarded"])
def test_unmodified(ranks, trial, guarded):
    for observed in ranks.once(observe, replace(trial, guarded=guarded)):
        for step in observed.steps:
            assert_identical(step.grads_after, step.grads_before, "step() modified a gradient")
