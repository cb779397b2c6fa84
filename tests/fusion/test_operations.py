"""Each operation of a kernel gives what torch's own does, on ordinary and on awkward numbers."""

import math

import pytest
import torch
from torch.nn import functional

from samestep.engine.fusion.source import CHUNK
from tests.fusion.harness import compiled

AWKWARD = [0.0, -0.0, 0.5, 1.5, 2.5, -1, 1, -7.25, 1e-3, 1e-30, 90, math.inf, -math.inf, math.nan]
UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor isfinite isinf
    isnan lgamma log log10 log1p log2 logical_not nan_to_num neg ones_like reciprocal relu round
    rsqrt sgn sigmoid sign sin sinh sqrt square tan tanh trunc zeros_like"""
BINARY = """add atan2 copysign div eq fmax fmin fmod ge gt hypot le logical_and logical_or
    logical_xor lt maximum minimum mul ne pow remainder sub"""


def named(names, arguments):
    def calling(name):
        return lambda *given: getattr(torch, name)(*given[:arguments])

    return {name: calling(name) for name in names.split()}


ON_FLOATS = {
    **named(UNARY, 1),
    **named(BINARY, 2),
    **{f"power {n}": lambda a, b, n=n: a**n for n in (2, 3, 0.5, -0.5, -1, -2, 1.5, 0)},
    "a number's power": lambda a, b: 0.9**a,
    "alpha": lambda a, b: a.sub(b, alpha=0.25),
    "addcdiv": lambda a, b: a.addcdiv(a, b, value=2),
    "addcmul": lambda a, b: a.addcmul(a, b, value=-2),
    "clamp": lambda a, b: a.clamp(-1, 2),
    "clamp by a tensor": lambda a, b: a.clamp(max=b),
    "clamp from below": lambda a, b: a.clamp(min=0.25),
    "in place, through a view": lambda a, b: (c := a.clone(), c.view(-1).mul_(b))[0],
    "lerp": lambda a, b: a.clamp(-9, 9).lerp(b.clamp(-9, 9), 0.25),
    "lerp from the end": lambda a, b: a.clamp(-9, 9).lerp(b.clamp(-9, 9), 0.75),
    "masked_fill": lambda a, b: a.masked_fill(~(b > 0), 3),
    "rsub": lambda a, b: 1 - a,
    "softplus": lambda a, b: functional.softplus(a, beta=2),
    "the length": lambda a, b: a.clamp(-1, 1) * a.numel() ** 0.5,
    "truncated division": lambda a, b: a.div(b, rounding_mode="trunc"),
    "where": lambda a, b: torch.where((a > b) | (b == 0), a, 2.0),
}
ON_INTEGERS = {
    **named("abs bitwise_not neg sign sqrt", 1),
    **named("add bitwise_and bitwise_or bitwise_xor floor_divide fmax fmod ge remainder", 2),
    **named("div", 2),
    "floored": lambda a, b: a.div(b, rounding_mode="floor"),
    "truncated": lambda a, b: a.div(b, rounding_mode="trunc"),
    "beside a float": lambda a, b: a * 0.5 < b,
    "narrowed": lambda a, b: (a * 100).to(torch.int8),
    "power": lambda a, b: a**b,
    "a large power": lambda a, b: a**33,
}
REDUCTIONS = {
    **named("sum mean max min amax amin var std count_nonzero", 1),
    **{f"norm {n}": lambda a, b, n=n: a.norm(n) for n in (0, 1, 2, 3, math.inf, -math.inf)},
    "all": lambda a, b: (a > -3).all(),
    "any": lambda a, b: (a > 3).any(),
    "dot": lambda a, b: a.dot(b),
    "biased": lambda a, b: a.var(unbiased=False),
    "of another's result": lambda a, b: (a / b.norm()).abs().max(),
}


def check(table, a, b, **tolerances):
    """One kernel writes each operation's result to an operand of its own."""
    expected = {name: operation(a, b) for name, operation in table.items()}
    results = {name: torch.zeros_like(value) for name, value in expected.items()}

    def all_of_them(a, b, *targets):
        for target, operation in zip(targets, table.values(), strict=True):
            target.copy_(operation(a, b))

    operands = [a, b, *results.values()]
    assert compiled(all_of_them, operands)([[operand] for operand in operands], []) == ([], {})
    torch.testing.assert_close(results, expected, equal_nan=True, **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_floats(dtype):
    numbers = torch.tensor(AWKWARD, dtype=dtype)
    check(ON_FLOATS, *torch.cartesian_prod(numbers, numbers).T.contiguous())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers(dtype):
    first, second = torch.tensor([-7, -1, 0, 1, 2, 12, 3**39]), torch.tensor([-3, -1, 1, 2, 5])
    check(ON_INTEGERS, *torch.cartesian_prod(first, second).T.contiguous().to(dtype))


@pytest.mark.parametrize("length", [2, 257, 2 * CHUNK + 1])
@pytest.mark.parametrize("intruder", [0, math.nan, -math.inf])
def test_reductions(length, intruder):
    a, b = torch.randn(2, length, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    a[length // 2] = intruder
    check(REDUCTIONS, a, b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_number_widens_and_every_tie_rounds_as_in_torch(dtype):
    narrow = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ties = ((narrow.double() + narrow.roll(1).double()) / 2).float()
    beside = [ties.nextafter(torch.tensor(end)) for end in (math.inf, -math.inf)]
    wide = torch.cat([ties, *beside, torch.tensor([65519.996, 65520, 3.4e38, 1e-45, 2.9e-8])])
    table = {"widened": lambda a, b: a.float(), "rounded": lambda a, b: b.to(dtype)}
    check(table, narrow.repeat(4)[: len(wide)], wide, rtol=0, atol=0)
