"""Small changes to a model, each for one thing that Cerebras refuses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def assignable_device(model: nn.Module) -> Iterator[None]:
    """The vendor assigns to `model.device`, which is read-only in transformers and Lightning."""
    original = type(model)
    if isinstance(getattr(original, "device", None), property):
        model.__class__ = type(original.__name__, (original,), {"device": None})
    try:
        yield
    finally:
        model.__class__ = original
