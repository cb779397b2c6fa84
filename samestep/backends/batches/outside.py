"""Makes resumable what an outside backend's own `batches` returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from samestep.backends.batches.passes import Passes
from samestep.backends.batches.plans import ReadPlan
from samestep.backends.batches.position import Position
from samestep.backends.batches.resumable import Batches


class _Shares:
    def __init__(self, source: Any, plan: ReadPlan) -> None:
        self._passes = Passes(source, plan)

    def __iter__(self) -> Iterator[Any]:
        return (read.share for read in self._passes.read(self._passes.loader()))


def resumable_batches(backend: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Batches:
    """Call `own`, which is some backend's `batches`."""
    given = dict(zip(("make_loader", "steps"), args, strict=False)) | kwargs
    if "split" in kwargs and not {"split", "kwargs"} & set(inspect.signature(own).parameters):
        source, split = given["make_loader"], kwargs.pop("split")
        if split is not None:  # it is given the shares, as a loader of this rank's own
            plan = backend._plan(source, given.get("sharded", False), split)  # noqa: SLF001
            args = partial(_Shares, source, plan), given.get("steps")
            kwargs = {"sharded": True}
    batches = own(*args, **kwargs)
    if isinstance(batches, Batches):
        return batches
    position = Position(given.get("make_loader"), backend.world_size, given.get("sharded", False))
    steps = given.get("steps")
    return Batches(backend, position, position.over(iter(batches), steps), steps)
