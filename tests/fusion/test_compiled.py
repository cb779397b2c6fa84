"""The compiled path. It runs in all three environments, so on three versions of torch."""

import math
import sys
import warnings

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.engine.fusion import kernel, native, operations
from samestep.engine.rules.rule import Rule
from tests.layouts import assert_follows_torch
from tests.support import assert_agree, assert_identical, parameters, run, state_of, take_steps


@pytest.fixture
def compilations(monkeypatch):
    """The kernels that are made during a test."""
    monkeypatch.setattr(kernel, "_kernels", {})
    monkeypatch.setattr(kernel, "_known", {})
    monkeypatch.setattr(native, "_warned", set())
    return kernel._kernels


def test_every_layout_follows_torch():
    assert_follows_torch("AdamW", fused=True)


def test_shapes_and_hyperparameters_cost_no_compilation(compilations):
    for sizes in ([(3, 4)], [(2, 3, 4), (7, 1)], [(5, n) for n in range(2, 9)]):
        ours, theirs = (parameters(0, dict(enumerate(sizes))) for _ in range(2))
        for params, fused in ((ours, True), (theirs, False)):
            optimizer = ss.LARS(params, lr=1, weight_decay=0.1, eta=0.1, fused=fused)
            for step, lr in enumerate([1, 0, 0.5]):
                optimizer.param_groups[0].update(lr=lr, momentum=0.5 + step / 10)
                take_steps(optimizer, [step])
        assert_agree(ours, theirs)
    assert len(compilations) == 1


def test_bf16_keeps_its_remainder_and_skips_cleanly():
    weight = nn.Parameter(torch.ones(40, dtype=torch.bfloat16))
    optimizer = ss.SGD([weight], lr=2**-12, skip_nonfinite=True, fused=True)
    weight.grad = torch.ones_like(weight)
    for _ in range(100):
        optimizer.step()
    exact = weight.float() + optimizer.state[weight]["remainder"]
    assert exact.unique().tolist() == [1 - 100 * 2**-12]
    before, weight.grad[0] = state_of(optimizer), math.nan
    optimizer.step()
    assert_identical(state_of(optimizer), before)


def test_float64_keeps_its_precision():
    ours, theirs = (nn.Parameter(torch.linspace(-1, 1, 40, dtype=torch.float64)) for _ in range(2))
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    for weight, optimizer in [
        (ours, ss.SGD([ours], fused=True, **options)),
        (theirs, torch.optim.SGD([theirs], **options)),
    ]:
        for _ in range(3):
            weight.grad = weight.detach().cos()
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-14)


class Accumulating(ss.Optimizer):
    def rule_for(self, param, group):
        return Rule(self.rule, any_shape=True)

    @staticmethod
    def rule(weight, grad, state, options):
        return weight - grad.ravel().cumsum(0).view_as(grad), {}


def test_a_rule_with_an_operation_that_kernels_lack_says_so_once_and_runs(compilations):
    weight = nn.Parameter(torch.zeros(4))
    weight.grad = torch.ones(4)
    optimizer = Accumulating([weight], {}, fused=True)
    with pytest.warns(UserWarning, match="Accumulating.rule uses cumsum.*eagerly") as caught:
        optimizer.step(), optimizer.step()
    assert len(caught) == 1
    assert weight.tolist() == [-2, -4, -6, -8]


@pytest.mark.parametrize(
    ("fault", "said"),
    [("{0} - {3} * {1} * {2}", "differs from it on dummy data"), ("{0} +", "could not compile")],
)
def test_faulty_generated_code_never_reaches_the_weights(fault, said, compilations, monkeypatch):
    monkeypatch.setitem(operations.ARITHMETIC, "addcmul", fault)
    weight = nn.Parameter(torch.zeros(1 << 22))
    weight.grad = torch.ones_like(weight)
    with pytest.raises(ss.SetupError, match=said):
        ss.SGD([weight], lr=0.5, fused=True).step()
    assert not weight.any()
    with pytest.warns(UserWarning, match=f"{said}.*runs eagerly instead"):
        ss.SGD([weight], lr=0.5).step()
    assert weight.unique().tolist() == [-0.5]


def test_a_tiny_job_never_waits_for_a_compiler(compilations):
    take_steps(ss.AdamW(parameters()), [0])
    assert not compilations


class BySize(ss.Optimizer):
    elementwise = True  # which is untrue

    @staticmethod
    def rule(weight, grad, state, options):
        return weight - (grad if len(weight) > 100 else 2 * grad), {}


def test_a_rule_that_branches_on_size_is_not_compiled_wrongly():
    with pytest.raises(ss.SetupError, match="branches on the size"):
        take_steps(BySize(parameters(), {}, fused=True), [0])


def test_a_rule_that_needs_shapes_says_that_it_runs_unfused():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        take_steps(ss.Muon([nn.Parameter(torch.ones(2, 2))], fused=True), [0])
    assert any("runs unfused" in str(warning.message) for warning in caught)


def test_without_a_compiler_it_says_so_once_or_raises(tmp_path, cold):
    script = """
import warnings, pytest, torch, samestep as ss
weight = torch.nn.Parameter(torch.zeros(1 << 22))
weight.grad = torch.ones(1 << 22)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for optimizer in (ss.SGD([weight], lr=1, skip_nonfinite=True), ss.SignSGD([weight], lr=1)) * 2:
        optimizer.step()
    matrix = torch.nn.Parameter(torch.zeros(2048, 2048))
    matrix.grad = torch.rand(2048, 2048)
    ss.DGCSGD([matrix], lr=1).step()
assert sum("runs eagerly instead" in str(warning.message) for warning in caught) == 1
assert weight.unique().tolist() == [-4]
with pytest.raises(ss.SetupError, match="C.. compiler"):
    ss.SGD([weight], lr=1, fused=True).step()
"""
    no_compiler = {"CXX": str(tmp_path / "absent")}
    run(sys.executable, "-c", script, env=no_compiler)


def test_a_zeroed_bf16_weight_owes_nothing_to_its_old_remainder():
    weight = nn.Parameter(torch.ones(40, dtype=torch.bfloat16))
    optimizer = ss.SGD([weight], lr=0.01, skip_nonfinite=True, fused=True)
    take_steps(optimizer, range(3))
    weight.data.zero_()
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert not weight.any()
