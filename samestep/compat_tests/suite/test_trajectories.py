"""Our optimizers against weights that other people's implementations computed."""

import pytest
import torch

from samestep.compat_tests.trials.fixed_gradients import FixedGradientRun, as_tensors, trajectories
from samestep.compat_tests.workloads.recipes import recipe

CASES = [
    pytest.param(case["optimizer"].lower(), case, id=f"{case['optimizer'].lower()}-{number}")
    for number, case in enumerate(trajectories("SGD", "LARS", "SignSGD"))
]


@pytest.mark.needs("numbers")
@pytest.mark.parametrize(("optimizer", "case"), CASES)
def test_trajectory(backend, optimizer, case, common):
    make = recipe(optimizer).optimizer
    run = FixedGradientRun(
        backend,
        as_tensors(case["params"]),
        lambda params: make(params, backend=backend, **case["args"], **common),
    )
    run.take([as_tensors(ranks[backend.rank % case["ranks"]]) for ranks in case["grads"]])
    torch.testing.assert_close(run.weights(), as_tensors(case["expected"]), rtol=1e-5, atol=1e-6)
