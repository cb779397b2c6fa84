"""Pruned weights, and exactly the state that is named for them, stay zero."""

import pytest
import torch

import samestep as ss
from samestep.compat_tests.suite.resuming import SmallRun, SquareFactor
from samestep.compat_tests.trials.fixed_gradients import FixedGradientRun
from samestep.compat_tests.workloads.recipes import recipe_names


def stripes(period):
    """A mask for `SmallRun`'s weight."""
    return torch.arange(8 * 12).view(8, 12) % period != 0


def assert_pruned(run, mask, when):
    values = run.values()
    assert torch.equal(values["mask of weight"], mask), f"The mask has changed {when}"
    named = [f"{name} of weight" for name in run.optimizer.state_names_to_sparsify()]
    for name in ["weight", *(name for name in named if name in values)]:
        assert not values[name][~mask].any(), f"{name} is not zero where it is pruned, {when}"
    return values


@pytest.mark.needs("numbers")
@pytest.mark.parametrize("optimizer", recipe_names())
def test_masks(backend, optimizer, common, tmp_path):
    first, second = stripes(2), stripes(3)
    run = SmallRun(backend, optimizer, seed=0, **common)
    run.optimizer.set_masks({"weight": first})
    start = assert_pruned(run, first, "before any step")
    run.take(0, 2)
    trained = assert_pruned(run, first, "after two steps")
    assert not torch.equal(trained["weight"], start["weight"]), "The kept weights do not train"

    run.optimizer.set_masks({"weight": second})
    changed = assert_pruned(run, second, "under a new mask")
    named = [f"{name} of weight" for name in run.optimizer.state_names_to_sparsify()]
    for name in trained.keys() - {"mask of weight"}:
        expected = trained[name] * second if name in ("weight", *named) else trained[name]
        assert torch.equal(changed[name], expected), f"A new mask changed too much of {name}"
    run.take(2, 1, save_to=tmp_path)

    resumed = SmallRun(backend, optimizer, seed=1, **common)
    ss.load(tmp_path, **resumed.objects)
    resumed.take(3, 2)
    assert_pruned(resumed, second, "after a resume")


@pytest.mark.needs("numbers")
def test_only_the_named_state(backend, common):
    weight = torch.tensor([[1.0, -4.0], [3.0, 2.0]])
    run = FixedGradientRun(
        backend, {"w": weight}, lambda params: SquareFactor(params, backend=backend, **common)
    )
    assert run.optimizer.state_names_to_sparsify() == ["follows"]
    run.optimizer.prune(0.5)
    run.take([{"w": weight}] * 2)
    (state,) = run.optimizer.state.values()
    got = {name: backend.to_host(state[name]).tolist() for name in ("follows", "dense", "factor")}
    threes = [[3, 3], [3, 3]]
    expected = {"follows": [[0, 3], [3, 0]], "dense": threes, "factor": threes}
    assert got == expected, f"The mask left the state as {got}"
    assert run.weights()["w"].tolist() == [[0, -12], [9, 0]]
