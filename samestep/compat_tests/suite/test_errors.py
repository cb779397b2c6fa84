"""Invalid arguments and sparse gradients are refused, before anything changes."""

import math
from functools import partial

import pytest
import torch

from samestep.compat_tests.suite.judging import assert_identical, refuses
from samestep.compat_tests.trials.fixed_gradients import FixedGradientRun
from samestep.compat_tests.trials.subjects import subject
from samestep.compat_tests.workloads.recipes import recipe

WEIGHTS = {"dense": torch.ones(2, 3), "embedding": torch.ones(3, 2)}


def builder(backend, optimizer, common):
    """A constructor that is valid until it is given further options."""
    keywords = {"lr": 0.1, **subject(optimizer).keywords, **common}
    return partial(recipe(optimizer).optimizer, backend=backend, **keywords)


def test_invalid_arguments(backend, optimizer, common):
    build = builder(backend, optimizer, common)
    run = FixedGradientRun(backend, WEIGHTS, build)
    params = run.model.named()
    numbers = [name for name, value in run.optimizer.defaults.items() if isinstance(value, float)]
    of_a_group = [{"lr": -0.1}, *({name: math.nan} for name in numbers)]
    guards = [{"accumulation_steps": 0}, {"max_grad_norm": 0.0}, {"max_grad_norm": math.nan}]
    for options in [*subject(optimizer).invalid, *guards, {"lr": math.nan}, {"lr": -0.1}]:
        assert refuses(build, params, **options), f"{options} was accepted"
    for options in of_a_group:
        groups = [{"params": params, **options}]
        assert refuses(build, groups), f"A group with {options} was accepted"
    assert refuses(build, []), "An empty list of parameters was accepted"


@pytest.mark.needs("numbers", "eager", "sparse")
def test_a_sparse_gradient_on_one_rank(backend, optimizer, common):
    run = FixedGradientRun(backend, WEIGHTS, builder(backend, optimizer, common))
    dense, embedding = run.model.values
    dense.grad, embedding.grad = torch.ones_like(dense), torch.ones_like(embedding)
    if backend.rank == backend.world_size - 1:
        embedding.grad = embedding.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        run.optimizer.step()
    assert_identical(run.weights(), WEIGHTS, "A refused step changed a weight")
