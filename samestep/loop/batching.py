"""Gives a backend its share of each batch, in a form that a checkpoint can resume."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from samestep._errors import UsageError
from samestep.data import Batches, LoaderSource, Position, ReadPlan, Sharing, Split, to_device
from samestep.data.batches import check_steps, stream
from samestep.data.epochs import Epochs
from samestep.data.equal_shapes import out_of_line
from samestep.distributed.collectives import calls_of_this_thread
from samestep.loop.dropout.rows import mark_lost
from samestep.loop.interface import Runner
from samestep.loop.loop_state import loop_state


def read_plan(
    backend: Runner, source: LoaderSource, sharded: bool, split: Split | None
) -> ReadPlan:
    """How this rank is to read a loader, given the arguments of `Backend.batches`."""
    if split is not None and (sharded or not callable(split)):
        raise UsageError(
            "split must be a function of (batch, rank, world_size), for a loader of all the "
            "data. Leave out either split or sharded=True."
        )
    if sharded:
        return ReadPlan()
    portable, records = loop_state(backend).portable is not None, not backend.capabilities.eager
    if backend.world_size == 1:
        return ReadPlan(None, split, seeded=portable)
    backend.check_shared_loader(source)
    sharing = Sharing(backend, partial(calls_of_this_thread, backend))
    return ReadPlan(sharing, split, True, records, records or portable)


def batches(
    backend: Runner,
    source: LoaderSource,
    steps: int | None,
    sharded: bool,
    split: Split | None,
    upload_early: Callable[[Any], Any] | None,
) -> Batches:
    """See `Backend.batches`."""
    check_steps(steps)
    position = Position(source, backend.world_size, sharded)
    read_plan(backend, source, sharded, split)  # refuses early

    def on_device() -> Iterator[Any]:
        plan = read_plan(backend, source, sharded, split)  # a load may have set a portable seed
        for share in stream(source, steps, plan, position, upload_early):
            moved = to_device(share, backend.device)
            if plan.sharing and loop_state(backend).portable:
                mark_lost(out_of_line(position.cursor.latest, plan, moved))
            yield moved

    return Batches(backend, position, on_device(), steps)


def resumable_batches(
    backend: Runner, own: Callable[..., Any], *args: Any, **kwargs: Any
) -> Batches:
    """Call `own`, which is any backend's `batches`, and may give a plain iterator."""
    given = dict(zip(("make_loader", "steps"), args, strict=False)) | kwargs
    steps, sharded = given.get("steps"), given.get("sharded", False)
    if "split" in kwargs and not {"split", "kwargs"} & set(inspect.signature(own).parameters):
        source, split = given["make_loader"], kwargs.pop("split")
        if split is not None:  # it is given the shares, as a loader of this rank's own
            args = partial(_Shares, source, read_plan(backend, source, sharded, split)), steps
            kwargs = {"sharded": True}
    result = own(*args, **kwargs)
    if isinstance(result, Batches):
        return result
    position = Position(given.get("make_loader"), backend.world_size, sharded)
    return Batches(backend, position, position.over(iter(result), steps), steps)


class _Shares:
    def __init__(self, source: Any, plan: ReadPlan) -> None:
        self._passes = Epochs(source, plan)

    def __iter__(self) -> Iterator[Any]:
        return (read.share for read in self._passes.read(self._passes.loader()))
