"""Our optimizers against weights that other people's implementations computed."""

import pytest
import torch

import samestep as ss
from samestep.compat_tests.supplied import SuppliedRun, as_tensors, trajectories


@pytest.mark.needs("numbers")
@pytest.mark.parametrize(
    "case", trajectories("SGD", "LARS", "SignSGD"), ids=lambda case: case["optimizer"]
)
def test_trajectory(backend, case):
    optimizer = getattr(ss, case["optimizer"])
    run = SuppliedRun(
        backend,
        as_tensors(case["params"]),
        lambda params: optimizer(params, backend=backend, **case["args"]),
    )
    run.take([as_tensors(ranks[backend.rank % case["ranks"]]) for ranks in case["grads"]])
    torch.testing.assert_close(run.weights(), as_tensors(case["expected"]), rtol=1e-5, atol=1e-6)
