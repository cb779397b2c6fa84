"""All ranks hold bit-equal weights after every step, although their gradients differ."""

from dataclasses import replace

import pytest

from samestep.compat_tests.suite.judging import assert_replicas_equal
from samestep.compat_tests.trials.observing import observe

pytestmark = [pytest.mark.needs("numbers"), pytest.mark.several_ranks]


@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "guarded"])
def test_weights(ranks, trial, guarded):
    assert_replicas_equal(ranks.once(observe, replace(trial, guarded=guarded)))
