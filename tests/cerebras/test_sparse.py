"""The vendor's own `cstorch.sparse`, on one of our optimizers."""

import cerebras.pytorch as cstorch
import pytest
import torch

import samestep as ss
from samestep.compat_tests.suite.resuming import SquareFactor
from samestep.compat_tests.trials.fixed_gradients import FixedGradientRun
from tests.support import random_tensors

SQUARE = {"w": (4, 4)}


def sparse_run(backend, seed):
    torch.manual_seed(seed)
    run = FixedGradientRun(
        backend, random_tensors(seed, SQUARE), lambda params: SquareFactor(params, backend=backend)
    )
    run.sparsity = cstorch.sparse.Static(sparsity=0.5)
    run.model.apply(run.sparsity)
    backend.vendor_optimizer(run.optimizer).apply(run.sparsity)
    return run


def zeros_after_steps(run):
    run.take([random_tensors(9, SQUARE)] * 2)
    ((weight, state),) = run.optimizer.state.items()
    (mask,) = run.model.buffers()
    assert mask.sum() == 8
    for name, tensor in {"weight": weight, **state}.items():
        masked = name in ("weight", *run.optimizer.state_names_to_sparsify())
        assert torch.equal(tensor != 0, mask) if masked else tensor.all(), name
    return mask.clone()


def reload(backend, path, how):
    first = sparse_run(backend, 0)
    mask = zeros_after_steps(first)
    second = sparse_run(backend, 1)
    if how == "samestep":
        ss.save(path, first.model, first.optimizer)
        ss.load(path, second.model, second.optimizer)
    else:
        state = {"model": first.model.state_dict(), "optimizer": first.optimizer.state_dict()}
        cstorch.save(state, str(path))
        second.model.load_state_dict((state := cstorch.load(str(path)))["model"])
        second.optimizer.load_state_dict(state["optimizer"])
    assert torch.equal(zeros_after_steps(second), mask)
    assert (second.optimizer.state[second.model.values[0]]["dense"] == 5).all()


@pytest.mark.parametrize("how", ["samestep", "cstorch"])
def test_it_masks_exactly_the_named_slots_after_a_reload_too(cpu_mode, tmp_path, how):
    cpu_mode.run(reload, tmp_path / "run", how)


def lower(backend):
    run = sparse_run(backend, 0)
    run.take([random_tensors(9, SQUARE)])
    return backend.lowering.carried, backend.lowering.frozen


def test_it_lowers(tracer):
    ((carried, frozen),) = tracer.run(lower)
    assert {f"optimizer.state.0.{name}" for name in ("follows", "dense", "factor")} <= carried
    assert not frozen
