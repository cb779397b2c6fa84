"""The elementwise formulas against torch in float64, from tiny numbers to infinite ones."""

import math

import pytest
import torch

from samestep.quirks.rewrites import elementwise, special

generator = torch.Generator().manual_seed(0)
SIZES = torch.cat(
    [
        torch.logspace(-30, 30, 121),
        torch.rand(100, generator=generator) * 12,
        1 - torch.logspace(-7, -0.1, 30),
        torch.tensor([0, 1, 2, 3, math.inf]),
    ]
)
X = torch.cat([SIZES, -SIZES, torch.tensor([math.nan])])
EDGES = torch.tensor([0, -0.0, 1e-20, 0.7, -3, 1e30, math.inf, -math.inf, math.nan])

UNARY = {
    elementwise: "acos angle asin asinh atan atanh entr exp2 expm1 frac log1p signbit sinh trunc",
    special: "erfc erfcx erfinv i0 i0e i1e lgamma log_ndtr ndtri",
}
BINARY = "copysign fmax fmin heaviside hypot logaddexp xlog1py xlogy"


def check(module, name, *operands):
    torchs = getattr(torch.special, name, None) or getattr(torch, name)
    actual, expected = getattr(module, name)(*operands), torchs(*(x.double() for x in operands))
    # Near its negative roots, lgamma is a difference of larger numbers.
    absolute = 2e-6 if name == "lgamma" else 1e-30
    expected = expected.to(actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=absolute, equal_nan=True)


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in UNARY for name in UNARY[module].split()]
)
def test_a_function_of_one_number(module, name):
    check(module, name, X)


@pytest.mark.parametrize("name", BINARY.split())
def test_a_function_of_two(name):
    check(elementwise, name, *torch.meshgrid(EDGES, EDGES, indexing="ij"))


@pytest.mark.parametrize("name", ["erfc", "erfinv", "i0", "i0e", "i1e", "lgamma", "log_ndtr"])
def test_second_derivatives_are_right_too(name):
    def second(function, x):
        (first,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0]

    x = torch.linspace(0.2, 0.9, 8)
    expected = second(getattr(torch.special, name, None) or getattr(torch, name), x.double())
    torch.testing.assert_close(
        second(getattr(special, name), x), expected.float(), rtol=1e-4, atol=1e-5
    )
