"""Our optimizers against weights that other people's implementations computed."""

import pytest

from samestep.compat_tests.suite.judging import assert_follows_trajectory
from samestep.compat_tests.trials.fixed_gradients import trajectories

CASES = [
    pytest.param(case["optimizer"].lower(), case, id=f"{case['optimizer'].lower()}-{number}")
    for number, case in enumerate(trajectories("SGD", "LARS", "SignSGD"))
]


@pytest.mark.needs("numbers")
@pytest.mark.parametrize(("optimizer", "case"), CASES)
def test_trajectory(backend, optimizer, case, common):
    assert_follows_trajectory(backend, optimizer, case, common)
