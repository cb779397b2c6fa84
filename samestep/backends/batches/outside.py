"""Makes resumable what an outside backend's own `batches` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samestep.backends.batches.position import Position
from samestep.backends.batches.resumable import Batches


def resumable_batches(backend: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Batches:
    """Call `own`, which is some backend's `batches`."""
    batches = own(*args, **kwargs)
    if isinstance(batches, Batches):
        return batches
    given = dict(zip(("make_loader", "steps"), args, strict=False)) | kwargs
    position = Position(given.get("make_loader"), backend.world_size, given.get("sharded", False))
    return Batches(backend, position, position.over(iter(batches), given.get("steps")))
