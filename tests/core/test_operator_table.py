"""`strict` passes no operator, and no form of one, that the vendors were never given."""

import pytest
import torch

import samestep as ss
from samestep.backends.registry import create_backend
from tests.vendor_operations import GENERAL_EXAMPLES, run_example


@torch.library.custom_op("samestep_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def findings_of(function, x=None, **options):
    backend = create_backend("strict", **options)
    with backend.inspector.findings() as findings:
        backend.step(function)(torch.ones(3, 3, requires_grad=True) if x is None else x)
    return findings


def test_an_operator_without_a_row_is_refused():
    (finding,) = findings_of(lambda x: doubled(x.detach()))
    assert "`samestep_tests::doubled`: XLA was never seen to take it" in finding.reason
    assert (finding.file, finding.vendors) == (__file__, ("xla", "cerebras"))


def test_an_untried_form_of_a_sound_operator_is_reported_once():
    backend = create_backend("strict")
    step = backend.step(lambda x: x.sin())
    with pytest.warns(ss.SamestepWarning, match=r"vouch for `sin` \(self empty\)") as caught:
        for _ in range(2):
            step(torch.ones(0))
    assert [warning.filename for warning in caught] == [__file__]


def test_an_untried_form_of_an_operator_with_faults_is_refused():
    (finding,) = findings_of(torch.linalg.svdvals, torch.ones(0, 2), vendors=["xla"])
    assert finding.reason == "`_linalg_svd` (A empty): XLA was never seen to take it."


def test_a_fault_holds_only_for_its_form_and_its_vendor():
    assert not findings_of(lambda x: x.scatter_reduce(0, x.long(), x, "amax"))
    (finding,) = findings_of(lambda x: x.scatter_reduce(0, x.long(), x, "prod"))
    assert "reduce=prod" in finding.reason and finding.vendors == ("cerebras",)


def test_hooks_are_judged_in_a_backward_pass_but_not_what_autograd_derives():
    def step(x, hook=lambda grad: grad):
        y = x.cumprod(0)  # whose gradient reads values on a CPU
        y.register_hook(hook)
        y.unfold(0, 2, 1).sum().backward()

    def hook(grad):
        return doubled(grad)

    assert not findings_of(step)
    assert [f.code for f in findings_of(lambda x: step(x, hook))] == ["return doubled(grad)"]


def test_inference_mode_meets_the_same_operators():
    with torch.inference_mode():
        assert not findings_of(lambda x: torch.nn.functional.linear(x, x).softmax(0).reshape(-1))
        assert [f.kind for f in findings_of(lambda x: x.argwhere())] == ["dynamic-shape"]


def test_one_hot_reads_a_value_only_if_it_must_count_the_classes():
    one_hot, labels = torch.nn.functional.one_hot, torch.arange(3)
    assert not findings_of(lambda x: one_hot(x, 3), labels, vendors=["xla"])
    assert "host-read" in [f.kind for f in findings_of(one_hot, labels, vendors=["xla"])]


def test_a_gradient_penalty_is_reported():
    def step(x):
        (grad,) = torch.autograd.grad(x.tanh().sum(), x, create_graph=True)
        grad.square().sum().backward()

    with pytest.warns(ss.SamestepWarning, match="a gradient of a gradient"):
        assert not findings_of(step)


@pytest.mark.parametrize(("trouble", "example"), GENERAL_EXAMPLES, ids=str)
def test_what_holds_for_any_operator_is_found(trouble, example):
    backend = create_backend("strict")
    with backend.inspector.findings() as findings:
        run_example(backend, example)
    assert trouble.subject in [finding.reason.partition(":")[0] for finding in findings]
