"""All ranks hold bit-equal weights after every step, although their gradients differ."""

from dataclasses import replace

import pytest

from samestep.compat_tests.judging import assert_identical
from samestep.compat_tests.observing import observe

pytestmark = [pytest.mark.needs("numbers"), pytest.mark.several_ranks]


@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "guarded"])
def test_weights(ranks, trial, guarded):
    first, *others = ranks.once(observe, replace(trial, guarded=guarded))
    for rank, notes in enumerate(others, start=1):
        for number, (ours, theirs) in enumerate(zip(notes.steps, first.steps, strict=True), 1):
            what = f"After step {number}, rank {rank} differs from rank 0"
            assert_identical(ours.weights, theirs.weights, what)
            assert_identical(ours.remainders, theirs.remainders, what)
