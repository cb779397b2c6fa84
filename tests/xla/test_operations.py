"""Operators that XLA alone gets wrong or refuses, with their rewrites on real XLA."""

import pytest
import torch

import samestep as ss
from tests.rewrite_cases import CASES, check_case
from tests.support import samestep_json

ON_THE_DEVICE = """
amax clamp_min count_nonzero diagonal diagonal_scatter exponential linalg.inv_ex norm.inf where
nn.functional.avg_pool2d nn.functional.batch_norm nn.functional.embedding_bag
nn.functional.conv_transpose2d nn.functional.max_pool2d
nn.functional.pdist nn.functional.pixel_shuffle
""".split()  # noqa: SIM905
ON_THE_HOST = ["as_strided_scatter", "linalg.matrix_rank", "linalg.svdvals", "norm.nuc"]


def test_a_sample_of_the_census():
    census = samestep_json(
        "conform", "--backend", "xla", "--operations", *ON_THE_DEVICE, *ON_THE_HOST
    )
    verdicts = {result["operator"]: result["verdict"] for result in census["results"]}
    assert verdicts == dict.fromkeys(ON_THE_DEVICE, "right") | dict.fromkeys(ON_THE_HOST, "slow")


@pytest.mark.parametrize("name", CASES)
def test_a_call_gives_the_results_of_plain_torch_even_in_inference_mode(name):
    check_case(ss.get_backend("xla"), name)
    with torch.inference_mode():
        check_case(ss.get_backend("xla"), name, gradients=False)


def test_a_tensor_on_the_host_is_left_alone():
    ss.get_backend("xla")
    with torch.inference_mode():
        infinity = torch.full((2,), -torch.inf)
        assert torch.func.functionalize(torch.amax)(infinity) == -torch.inf
    assert "Amax" in torch.ones(2, requires_grad=True).amax().grad_fn.name()


def test_complex_doubles_are_refused_for_as_long_as_the_vendor_loses_half_of_them():
    xla, number = ss.get_backend("xla"), torch.tensor([1 + 2j], dtype=torch.complex128)
    assert number.to(xla.device).cpu() == 1
    with pytest.raises(ValueError, match="complex128"):
        torch.fft.rfft(xla.tensor(torch.ones(4, dtype=torch.float64)))
