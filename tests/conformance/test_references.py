"""The references themselves, against torch.optim and other people's implementations."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import torch

from samestep.compat_tests.trials.fixed_gradients import trajectories
from samestep.compat_tests.trials.subjects import subject
from samestep.compat_tests.workloads.recipes import RECIPES
from tests.support import parameters, random_tensors, take_steps


def follow(name, weight, steps, options):
    """The reference's last weight. Each step lists every rank's gradient."""
    found, weight = subject(name), np.array(weight, dtype=np.float64)
    states = [defaultdict(partial(np.zeros, weight.shape)) for _ in steps[0]]
    for number, grads in enumerate(np.array(steps, dtype=np.float64)):
        for state in states:
            state["step"] = number
        given = (grads, states) if found.own_exchange else (grads.mean(0), states[0])
        weight = np.asarray(found.reference(weight, *given, **options))
    return weight


def test_every_optimizer_of_ours_has_one():
    assert [name for name in RECIPES if subject(name).reference is None] == ["kfac"]


@pytest.mark.parametrize(
    ("name", "theirs", "tolerance"),
    [
        ("sgd", torch.optim.SGD, 1e-12),
        ("adam", torch.optim.Adam, 1e-12),
        ("adamw", torch.optim.AdamW, 1e-12),
        ("rmsprop", torch.optim.RMSprop, 1e-12),
        ("adagrad", torch.optim.Adagrad, 1e-12),
        ("lion", pytorch_optimizer.Lion, 1e-12),
        ("muon", torch.optim.Muon, 5e-3),  # torch iterates in bfloat16; a weight moves by 0.05
    ],
)
def test_against_another_optimizer(name, theirs, tolerance):
    shapes = {"wide": (3, 6), "tall": (7, 2)}
    for options in subject(name).option_sets:
        if "dampen_first_step" in options:  # Cerebras's way, which the trajectories cover
            continue
        params = parameters(0, shapes, torch.float64)
        take_steps(theirs(params, lr=0.03, **options), range(5))
        for param, (key, start) in zip(params, random_tensors(0, shapes).items(), strict=True):
            steps = [[random_tensors(1000 + seed, shapes)[key].numpy()] for seed in range(5)]
            ours = follow(name, start.numpy(), steps, {"lr": 0.03, **options})
            np.testing.assert_allclose(ours, param.detach(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", trajectories("SGD", "LARS", "SignSGD", "DGCSGD"))
def test_against_a_trajectory(case):
    for key, start in case["params"].items():
        steps = [[grads[key] for grads in ranks] for ranks in case["grads"]]
        ours = follow(case["optimizer"].lower(), start, steps, case["args"])
        np.testing.assert_allclose(ours, case["expected"][key], rtol=1e-6, atol=1e-7)
