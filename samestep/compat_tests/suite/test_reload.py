"""A new optimizer that loads `state_dict()` continues bit for bit."""

import pytest

from samestep.compat_tests.suite.judging import assert_identical
from samestep.compat_tests.trials.observing import observe, reload_halfway


@pytest.mark.needs("numbers")
def test_round_trip(ranks, trial):
    unbroken = ranks.once(observe, trial)
    for whole, reloaded in zip(unbroken, ranks.run(reload_halfway, trial), strict=True):
        what = "The run differs after a reload, so something is not in state_dict()"
        assert_identical(reloaded, whole.final, what)
