"""Invalid arguments and sparse gradients are refused, before anything changes."""

import math

import pytest
import torch

from samestep.compat_tests.fixed_gradients import FixedGradientRun
from samestep.compat_tests.judging import assert_identical
from samestep.compat_tests.subjects import subject
from samestep.compat_tests.workloads.recipes import recipe

WEIGHTS = {"dense": torch.ones(2, 3), "embedding": torch.ones(3, 2)}


def build(optimizer, params, backend, **options):
    valid = {"lr": 0.1, **subject(optimizer).keywords}
    return recipe(optimizer).optimizer(params, backend=backend, **valid | options)


def refuses(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except ValueError:
        return True
    return False


def test_invalid_arguments(backend, optimizer):
    run = FixedGradientRun(backend, WEIGHTS, lambda params: build(optimizer, params, backend))
    params = run.model.named()
    numbers = [name for name, value in run.optimizer.defaults.items() if isinstance(value, float)]
    of_a_group = [{"lr": -0.1}, *({name: math.nan} for name in numbers)]
    common = [{"accumulation_steps": 0}, {"max_grad_norm": 0.0}, {"max_grad_norm": math.nan}]
    for options in [*subject(optimizer).invalid, *common, {"lr": math.nan}, {"lr": -0.1}]:
        assert refuses(build, optimizer, params, backend, **options), f"{options} was accepted"
    for options in of_a_group:
        groups = [{"params": params, **options}]
        assert refuses(build, optimizer, groups, backend), f"A group with {options} was accepted"
    assert refuses(build, optimizer, [], backend), "An empty list of parameters was accepted"


@pytest.mark.needs("numbers", "eager")
def test_a_sparse_gradient_on_one_rank(backend, optimizer):
    run = FixedGradientRun(backend, WEIGHTS, lambda params: build(optimizer, params, backend))
    dense, embedding = run.model.values
    dense.grad, embedding.grad = torch.ones_like(dense), torch.ones_like(embedding)
    if backend.rank == backend.world_size - 1:
        embedding.grad = embedding.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        run.optimizer.step()
    assert_identical(run.weights(), WEIGHTS, "A refused step changed a weight")
