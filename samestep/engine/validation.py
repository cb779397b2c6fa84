"""Checks on optimizers' arguments, which NaN fails too."""

from __future__ import annotations

import math
import operator
from numbers import Integral, Real
from typing import Any

from torch import Tensor


def require_number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> None:
    """Raise a `ValueError` unless `value` is a number within the bounds."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    given = [
        ("at least", operator.ge, at_least),
        ("above", operator.gt, above),
        ("below", operator.lt, below),
        ("at most", operator.le, at_most),
    ]
    bounds = [(words, holds, bound) for words, holds, bound in given if bound is not None]
    is_number = isinstance(value, Real) and not math.isnan(value)
    if not (is_number and all(holds(value, bound) for _, holds, bound in bounds)):
        wanted = " and".join(f" {words} {bound:g}" for words, _, bound in bounds)
        raise ValueError(f"{name} must be a number{wanted}, not {value!r}.")


def require_non_negative(group: dict[str, Any], *names: str) -> None:
    """Raise a `ValueError` unless each of these options is a number, 0 or more."""
    for name in names:
        require_number(name, group[name], at_least=0)


def require_integer(name: str, value: Any, *, at_least: int | None = None) -> None:
    """Raise a `ValueError` unless `value` is a whole number within the bound."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    require_number(name, value, at_least=at_least)


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Raise a `ValueError` unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
