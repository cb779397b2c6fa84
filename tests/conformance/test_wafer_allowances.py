"""The wafer's tolerance, tried on a CPU whose models multiply in bfloat16."""

import pytest
import torch

import samestep as ss
from samestep.backends.registry import backend_names
from samestep.compat_tests.suite import test_kfac as kfac_checks
from samestep.compat_tests.trials.fixed_gradients import trajectories
from samestep.compat_tests.workloads import zoo
from samestep.compat_tests.workloads.allowances import default_timeout, model_tolerance


class HalfMatmuls(ss.Backend):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def move_model(self, model):
        forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        model.forward = lambda batch: forward(batch).float()


def follow(name, case):
    kfac_checks.test_kfac_trajectory(HalfMatmuls(name), "kfac", case, {})


@pytest.mark.parametrize("case", trajectories("KFAC"), ids=["eigen", "inverse"])
def test_kfac_in_bfloat16_passes_only_as_a_wafer_and_a_wrong_damping_still_fails(case):
    follow("cerebras", case)
    with pytest.raises(AssertionError, match="not close"):
        follow("cerebras:cpu", case)
    wrong = case["args"] | {"damping": 10 * case["args"]["damping"]}
    with pytest.raises(AssertionError, match="not close"):
        follow("cerebras", case | {"args": wrong})


@pytest.mark.parametrize(("name", "passes"), [("cerebras", True), ("cpu", False)])
def test_a_model_in_bfloat16_passes_only_as_a_wafer(name, passes):
    torch.manual_seed(0)
    model, data = zoo.ZOO["encoder"](), zoo.batches(2)
    faults = zoo.faults(HalfMatmuls(name), model, data, zoo.in_plain_torch(model, data))
    assert (faults == []) == passes, faults


def test_no_other_backend_is_allowed_more():
    others = set(backend_names()) - {"cerebras"}
    allowed = {(model_tolerance(name), default_timeout(name, False)) for name in others}
    assert allowed == {(1e-4, 120)}
    assert default_timeout("cerebras", False) > 3600  # the vendor's own wait for an image
