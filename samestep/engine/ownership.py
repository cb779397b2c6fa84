"""Keeps a preconditioner and a compressed exchange off the same parameters."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# For each parameter, its newest owner in each of two roles: preconditioner (True) and optimizer.
_owners = WeakIdKeyDictionary()


def claim(params: Iterable[Tensor], owner: object) -> None:
    """Record that `owner` works on `params`, or raise a `ValueError` if that cannot be.

    A preconditioner has a true `_preconditions`, and an optimizer that exchanges anything
    but dense gradients has a true `_compresses`.
    """
    params = list(params)
    if _conflict(params, owner):
        gc.collect()  # the other may be out of use already
        if names := _conflict(params, owner):
            raise ValueError(
                f"{names[0]} needs dense gradients averaged over all ranks, which {names[1]} never "
                "forms. Use it in front of a dense optimizer, such as SGD."
            )
    for param in params:
        _owners.setdefault(param, {})[_preconditions(owner)] = weakref.ref(owner)


def _preconditions(owner: object) -> bool:
    return bool(getattr(owner, "_preconditions", False))


def _conflict(params: list[Tensor], owner: object) -> tuple[str, str] | None:
    for param in params:
        reference = _owners.get(param, {}).get(not _preconditions(owner))
        if reference is not None and (other := reference()) is not None:
            front, back = (owner, other) if _preconditions(owner) else (other, owner)
            if getattr(back, "_compresses", False):
                return type(front).__name__, type(back).__name__
    return None
