"""Gives a backend its share of each batch, in a form that a checkpoint can resume."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from samestep._errors import UsageError
from samestep.data import Batches, LoaderSource, Position, ReadPlan, Split
from samestep.data.batch_tree import to_device
from samestep.data.batches import check_steps, stream
from samestep.data.epochs import EpochReader
from samestep.data.read_plan import Sharing
from samestep.data.splitting import misaligned_tensors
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
    read_plan(backend, source, sharded, split)  # only to raise now, and not at the first batch

    def on_device() -> Iterator[Any]:
        plan = read_plan(backend, source, sharded, split)  # a load may have set a portable seed
        for share in stream(source, steps, plan, position, upload_early):
            moved = to_device(share, backend.device)
            if plan.sharing and loop_state(backend).portable:
                mark_lost(misaligned_tensors(position.cursor.latest, plan, moved))
            yield moved

    return Batches(backend, position, on_device(), steps)


def resumable_batches(
    backend: Runner, own: Callable[..., Any], *args: Any, **kwargs: Any
) -> Batches:
    """Call `own`, a backend's `batches`, and add a position if it gives a plain iterator."""
    given = dict(zip(("make_loader", "steps"), args, strict=False)) | kwargs
    steps, sharded = given.get("steps"), given.get("sharded", False)
    if "split" in kwargs and not {"split", "kwargs"} & set(inspect.signature(own).parameters):
        source, split = given["make_loader"], kwargs.pop("split")
        if split is not None:  # `own` takes no split=, so give it a loader of this rank's shares
            args = partial(_Shares, source, read_plan(backend, source, sharded, split)), steps
            kwargs = {"sharded": True}
    result = own(*args, **kwargs)
    if isinstance(result, Batches):
        return result
    position = Position(given.get("make_loader"), backend.world_size, sharded)
    return Batches(backend, position, position.track(iter(result), steps), steps)


class _Shares:
    def __init__(self, source: Any, plan: ReadPlan) -> None:
        self._reader = EpochReader(source, plan)

    def __iter__(self) -> Iterator[Any]:
        return (batch.share for batch in self._reader.read(self._reader.loader()))
