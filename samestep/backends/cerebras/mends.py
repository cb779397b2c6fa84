"""Small changes to a model, each for one thing that Cerebras refuses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn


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


def register_tables(model: nn.Module) -> bool:
    """Make unsaved buffers of the matrices that are plain attributes. True if there were any.

    A model moves such a table in its forward pass, where it would be an input that nothing feeds.
    """
    tables = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.ndim > 1 and not value.requires_grad
    ]
    for module, name in tables:
        module.register_buffer(name, vars(module).pop(name), persistent=False)
    return bool(tables)
