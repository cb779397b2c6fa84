"""The compiled path. It runs in all three environments, so on three versions of torch."""

import math
import sys
import warnings

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.engine.fusion import kernels
from tests.layouts import assert_follows_torch
from tests.support import assert_agree, assert_identical, parameters, run, state_of, take_steps


@pytest.fixture
def compilations(monkeypatch):
    """The graphs that reach Inductor during a test."""
    graphs, compile_graph = [], kernels._compile
    monkeypatch.setattr(kernels, "_kernels", {})
    monkeypatch.setattr(
        kernels, "_compile", lambda graph: graphs.append(graph) or compile_graph(graph)
    )
    return graphs


def test_every_layout_follows_torch():
    assert_follows_torch("AdamW", fused=True)


def test_shapes_and_hyperparameters_cost_no_compilation(compilations):
    import torch._dynamo

    settings = torch._dynamo.config.get_config_copy()
    for sizes in ([(3, 4)], [(2, 3, 4), (7, 1)], [(5, n) for n in range(2, 9)]):
        ours, theirs = (parameters(0, dict(enumerate(sizes))) for _ in range(2))
        for params, fused in ((ours, True), (theirs, False)):
            optimizer = ss.LARS(params, lr=1, weight_decay=0.1, eta=0.1, fused=fused)
            for step, lr in enumerate([1, 0, 0.5]):
                optimizer.param_groups[0].update(lr=lr, momentum=0.5 + step / 10)
                take_steps(optimizer, [step])
        assert_agree(ours, theirs)
    assert len(compilations) == 1
    assert torch._dynamo.config.get_config_copy() == settings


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


def test_a_rule_that_the_compiler_rejects_leaves_the_others_fused(monkeypatch):
    def rejecting_sign(graph, compile_graph=kernels._compile):
        if "sign" in graph.code:
            raise NotImplementedError("no lowering for sign")
        return compile_graph(graph)

    monkeypatch.setattr(kernels, "_kernels", {})
    monkeypatch.setattr(kernels, "_compile", rejecting_sign)
    with pytest.raises(ss.SetupError, match=r"no lowering for sign.*another way"):
        take_steps(ss.SignSGD(parameters(), lr=0.1, fused=True), [0])
    ours, theirs = parameters(), parameters()
    take_steps(ss.SGD(ours, lr=0.1, fused=True), [0])
    take_steps(torch.optim.SGD(theirs, lr=0.1), [0])
    assert_agree(ours, theirs)


def test_faulty_generated_code_never_reaches_the_weights(monkeypatch):
    def faulty(weight, *others):
        weight.fill_(7)
        raise NameError("s0")

    monkeypatch.setattr(kernels, "_kernels", {})
    monkeypatch.setattr(kernels, "_broken_devices", {})
    monkeypatch.setattr("torch._inductor.compile", lambda *arguments: faulty)
    weight = nn.Parameter(torch.zeros(1 << 22))
    weight.grad = torch.ones_like(weight)
    with pytest.warns(UserWarning, match="NameError: s0.*runs eagerly instead"):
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
    for optimizer in (ss.SGD([weight], lr=1), ss.SignSGD([weight], lr=1)) * 2:
        optimizer.step()
assert sum("runs eagerly instead" in str(warning.message) for warning in caught) == 1
assert weight.unique().tolist() == [-4]
with pytest.raises(ss.SetupError, match="C.. compiler"):
    ss.SGD([weight], lr=1, fused=True).step()
"""
    no_compiler = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    run(sys.executable, "-c", script, env=no_compiler)


def test_a_zeroed_bf16_weight_owes_nothing_to_its_old_remainder():
    weight = nn.Parameter(torch.ones(40, dtype=torch.bfloat16))
    optimizer = ss.SGD([weight], lr=0.01, skip_nonfinite=True, fused=True)
    take_steps(optimizer, range(3))
    weight.data.zero_()
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert not weight.any()
