"""Formulas for the error, gamma and Bessel functions, good to float32.

Their polynomials are fitted when first used, to torch's own functions in float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor, special

from samestep.quirks.rewrites.building import with_slope

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)  # B₂, B₄, B₆, B₈
_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)
_SHIFT = 8  # after which asymptotic series are exact in float32


def _fitted(
    function: Callable[[Tensor], Tensor], low: float, high: float, degree: int
) -> Callable[[Tensor], Tensor]:
    """A smooth `function` between `low` and `high`, as a sum of Chebyshev polynomials."""

    @functools.cache
    def coefficients() -> list[float]:
        def on_host(x: np.ndarray[Any, Any]) -> Any:
            return np.array(function(torch.from_numpy(x)).tolist())

        return list(map(float, Chebyshev.interpolate(on_host, degree, [low, high]).coef))

    def evaluate(x: Tensor) -> Tensor:
        t = (x - (high + low) / 2) * (2 / (high - low))
        last = before = torch.zeros_like(t)
        for coefficient in coefficients()[:0:-1]:  # Clenshaw's recurrence
            last, before = 2 * t * last - before + coefficient, last
        return t * last - before + coefficients()[0]

    return evaluate


def _fitted_to_infinity(
    function: Callable[[Tensor], Tensor], degree: int
) -> Callable[[Tensor], Tensor]:
    """The same for all positive numbers, if `function` tends to a limit."""
    evaluate = _fitted(lambda u: function(3 / u - 3), 0, 1, degree)
    return lambda x: evaluate(3 / (3 + x))


# The error function

_erfcx = _fitted_to_infinity(lambda x: special.erfcx(x) * (1 + x), 12)


def _tail_ratio(depth: Tensor) -> Tensor:
    """erfinv(y) / y, where `depth` is log(1 - log(1 - y²))."""
    y = (-torch.expm1(-depth.expm1())).sqrt()
    return -special.ndtri((-depth.expm1()).exp() / (2 + 2 * y)) / (_ROOT_2 * y)


_log_tail_ratio = _fitted(lambda depth: _tail_ratio(depth).log(), 0, 4.7, 26)


@with_slope(lambda x: 2 * x * erfcx(x) - 2 / _ROOT_PI)
def erfcx(x: Tensor) -> Tensor:
    right = _erfcx(x.abs()) / (1 + x.abs())
    return torch.where(x < 0, 2 * x.square().exp() - right, right)


@with_slope(lambda x: -2 / _ROOT_PI * (-x.square()).exp())
def erfc(x: Tensor) -> Tensor:
    right = (-x.square()).exp() * erfcx(x.abs())
    return torch.where(x < 0, 2 - right, right)


@with_slope(lambda x: _ROOT_2 / _ROOT_PI / erfcx(-x / _ROOT_2))
def log_ndtr(x: Tensor) -> Tensor:
    left = (erfcx(-x / _ROOT_2) / 2).log() - x.square() / 2
    return torch.where(x < 0, left, (-erfc(x / _ROOT_2) / 2).log1p())


def _erfinv(y: Tensor, one_minus_square: Tensor) -> Tensor:
    ratio = _log_tail_ratio((1 - one_minus_square.log()).log()).exp()
    return y * ratio.masked_fill(one_minus_square == 0, math.inf)


@with_slope(lambda y: _ROOT_PI / 2 * erfinv(y).square().exp())
def erfinv(y: Tensor) -> Tensor:
    return _erfinv(y, (1 - y) * (1 + y))


@with_slope(lambda p: _ROOT_2 * _ROOT_PI * (ndtri(p).square() / 2).exp())
def ndtri(p: Tensor) -> Tensor:
    return _ROOT_2 * _erfinv(2 * p - 1, 4 * p * (1 - p))


# The gamma function

_lgamma_between_roots = _fitted(lambda x: x.lgamma() / ((x - 1) * (x - 2)), 1, 3.1, 12)


@with_slope(lambda x: polygamma(0, x))
def lgamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    series = sum(b / (2 * k * (2 * k - 1)) * z ** (1 - 2 * k) for k, b in enumerate(_BERNOULLI, 1))
    stirling = (z - 0.5) * (z.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    small = z * (z - 1) * _lgamma_between_roots(z + 1) - z.log()
    middle = (z - 1) * (z - 2) * _lgamma_between_roots(z)
    right = torch.where(z < 1, small, torch.where(z < 3, middle, stirling))
    left = math.log(math.pi) - ((x - x.round()) * math.pi).sin().abs().log() - right
    return torch.where(x < 0, left, right).masked_fill(x.isinf(), math.inf)


def mvlgamma(x: Tensor, p: int) -> Any:
    return sum(lgamma(x - n / 2) for n in range(p)) + p * (p - 1) / 4 * math.log(math.pi)


def polygamma(n: int, x: Tensor) -> Any:
    """The derivative of order `n + 1` of `lgamma`."""
    return with_slope(functools.partial(polygamma, n + 1))(functools.partial(_polygamma, n))(x)


def _polygamma(n: int, x: Tensor) -> Tensor:
    z, factorial = torch.where(x < 0, 1 - x, x), math.factorial
    far = z + _SHIFT
    total = factorial(n - 1) * far**-n if n else -far.log()
    total = total + factorial(n) / 2 * far ** (-n - 1)
    for k, b in enumerate(_BERNOULLI, 1):
        total = total + b * factorial(2 * k + n - 1) / factorial(2 * k) * far ** (-2 * k - n)
    for shift in reversed(range(_SHIFT)):
        total = total + float(factorial(n)) * (z + shift) ** (-n - 1)
    right = total if n % 2 else -total
    # By reflection. Each derivative of the cotangent is a polynomial in it.
    derivative = Polynomial([0, 1])
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-1, 0, -1])
    turn = (x - x.round()) * math.pi
    cotangent = turn.cos() / turn.sin()
    terms = (float(c) * cotangent**power for power, c in enumerate(derivative.coef) if c)
    left = (-1) ** n * right - math.pi ** (n + 1) * sum(terms)
    left = left.masked_fill(turn == 0, math.nan) if n == 0 else left
    return torch.where(x < 0, left, right)


# Modified Bessel functions of the first kind

_i0e = _fitted_to_infinity(lambda x: special.i0e(x) * (1 + x).sqrt(), 18)
_i1e = _fitted_to_infinity(lambda x: special.i1e(x) / x * (1 + x) ** 1.5, 18)


def _i1e_over(x: Tensor) -> Tensor:
    """i1e(x) / x, times 1 + |x|, which would otherwise underflow."""
    return _i1e(x.abs()) * (1 + x.abs()).rsqrt()


@with_slope(lambda x: i1e(x) - x.sign() * i0e(x))
def i0e(x: Tensor) -> Tensor:
    return _i0e(x.abs()) * (1 + x.abs()).rsqrt()


@with_slope(lambda x: i0e(x) - _i1e_over(x))
def i1e(x: Tensor) -> Tensor:
    return torch.where(x.isinf(), x.sign(), x / (1 + x.abs())) * _i1e_over(x)


@with_slope(lambda x: i1(x))
def i0(x: Tensor) -> Any:
    return i0e(x) * x.abs().exp()


@with_slope(lambda x: (i0e(x) - _i1e_over(x) / (1 + x.abs())) * x.abs().exp())
def i1(x: Tensor) -> Any:
    return i1e(x) * x.abs().exp()
