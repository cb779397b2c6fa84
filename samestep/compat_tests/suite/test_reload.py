"""A new optimizer that loads `state_dict()` continues bit for bit."""

import pytest

from samestep.compat_tests.judging import assert_identical
from samestep.compat_tests.observing import observe, resume


@pytest.mark.needs("numbers")
def test_round_trip(ranks, trial):
    unbroken = ranks.once(observe, trial)
    everyone = ranks.run(resume, trial, [notes.saved for notes in unbroken])
    for whole, resumed in zip(unbroken, everyone, strict=True):
        what = "The run differs after a reload, so something is not in state_dict()"
        assert_identical(resumed.steps[-1].weights, whole.steps[-1].weights, what)
        assert_identical(resumed.final_state, whole.final_state, what)
