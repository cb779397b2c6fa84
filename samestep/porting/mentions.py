"""What an original's code could read, so that a user's change to that is not passed over."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from samestep.porting.refusal import Refusal

_SCALERS = {"found_inf", "grad_scale"}  # the engine answers to these


@functools.cache
def names_in(kind: type) -> frozenset[str]:
    """The attributes and strings in its classes, and in the functions of their modules."""
    classes = [it for it in kind.__mro__ if it not in torch.optim.Optimizer.__mro__]
    names = {name for it in classes for name in vars(it)}
    for holder in (*classes, *(sys.modules.get(it.__module__) for it in classes)):
        for member in getattr(holder, "__dict__", {}).copy().values():
            for code in _codes(member):
                names.update(code.co_names, (it for it in code.co_consts if isinstance(it, str)))
    return frozenset(names - _SCALERS)


def marks_on(kind: type, params: Sequence[Tensor]) -> dict[tuple[int, str], Any]:
    """The attributes of parameters that it could read, by each one's place."""
    names = names_in(kind)
    marks = {(n, k): v for n, p in enumerate(params) for k, v in vars(p).items() if k in names}
    for (_, name), value in marks.items():
        if not isinstance(value, int | float | str | None):
            raise Refusal(
                "python-state",
                f"It may read a parameter's `{name}`, which is set from outside, and is no number.",
            )
    return marks


def overrides(kind: type, method: str) -> bool:
    """Whether it has its own version of one of torch's methods."""
    return getattr(kind, method) is not getattr(torch.optim.Optimizer, method)


@functools.cache
def zero_grad_does_more(kind: Any) -> bool:
    """Whether its own `zero_grad` touches anything but gradients."""
    codes = _codes(kind.zero_grad) if overrides(kind, "zero_grad") else ()
    return any(
        it.opname == "STORE_SUBSCR"
        or (it.opname == "STORE_ATTR" and it.argval != "grad")
        or (it.opname == "LOAD_ATTR" and it.argval == "state")
        for code in codes
        for it in dis.get_instructions(code)
    )


def _codes(member: object) -> Iterator[CodeType]:
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    if inspect.isfunction(member):
        member = getattr(inspect.unwrap(member), "__code__", None)
    if isinstance(member, CodeType):
        yield member
        for constant in member.co_consts:
            yield from _codes(constant)
