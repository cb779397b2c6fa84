"""Iterates over a loader's epochs, keeps a bookmark of where it is, and returns to one.

A shuffle is repeated by giving the RNGs the states that they had as its epoch began.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from samestep._errors import UsageError
from samestep.data import loaders
from samestep.data.digests import resemble, sketch
from samestep.data.epochs import EpochReader, prefetched
from samestep.data.generators import generators_in
from samestep.data.indices import pool_of
from samestep.data.read_plan import LoadedBatch, Resume
from samestep.data.workers import example_generators
from samestep.utils.rng import GLOBAL, Snapshot, restore, snapshot


@dataclasses.dataclass
class Bookmark:
    """A saved position. Its field names are a stored format, in which a pass is an epoch.

    `passes` and the fields after it are known only if this process iterates over the loader.
    """

    done: int = 0  # batches since the run began
    at_origin: Snapshot | None = None  # RNG states, like every `at_` field: as the run began
    ranks: int | None = None  # of the run that saved it
    at_present: Snapshot | None = None  # as it was saved; kept only until a resumed run catches up
    at_last: Snapshot | None = None  # before the last batch was read, unless the order was fixed
    last: list[float] | None = None  # that batch's digest, which 0.2.0 did not keep
    alone: bool = False  # the loader ran in a process of its own, whose RNGs no loop advances
    passes: int | None = None  # complete epochs
    in_pass: int = 0  # batches of the current epoch
    at_opening: Snapshot | None = None  # before this epoch's loader was made
    at_start: Snapshot | None = None  # before that loader was iterated over
    sketch: list[float] = dataclasses.field(default_factory=list)  # its first batch's digest
    epoch: int | None = None  # what its sampler's `set_epoch` was given
    age: int | None = None  # as in `Resume`
    at_workers: Sequence[str | None] = ()
    layout: dict[str, Any] = dataclasses.field(default_factory=dict)  # see `loaders.layout_of`
    spent: bool = False  # the epoch has no batch left

    def fitted_to(self, loader: Any, only_size: bool = False) -> Bookmark:
        """Refuse a loader whose layout has changed, unless the next epoch can begin instead."""
        for name, now in loaders.layout_of(loader).items() if self.in_pass else ():
            then: Any = None if only_size and name != "batch size" else self.layout.get(name)
            if None in (then, now) or (resemble(then, now) if name == "data" else then == now):
                continue
            if not self.spent:
                change = "has changed" if name == "data" else f"was {then} and is now {now}"
                raise not_resumable(f"The loader's {name} {change}")
            epoch, passes = None if self.epoch is None else self.epoch + 1, (self.passes or 0) + 1
            return dataclasses.replace(
                self, passes=passes, epoch=epoch, in_pass=0, at_start=self.at_present, age=0
            )
        return self


def not_resumable(evidence: str) -> UsageError:
    """The error for a loader that cannot be brought to a saved position."""
    return UsageError(
        f"{evidence}, so resuming would skip or repeat rows. Keep the loader's data and batch "
        "size, and shuffle it by a seeded generator of its own. Or load the rest of the run "
        "without the batches, which then start a new epoch."
    )


class Cursor:
    """A run's position in its loader.

    Attributes:
        loader: the one that is being read, if this process reads it.
        latest: the batch that it gave last.
        idle: its run has given all its steps, and another can go on from there.
    """

    reader: EpochReader
    latest: LoadedBatch

    def __init__(self, source: Any) -> None:
        self.source, self.current, self.idle = source, Bookmark(), False
        self.loader: Any = None
        self.upload: Callable[[Any], Any] | None = None
        self._of_source: list[Any] | None = None  # the global RNGs and the source's
        self._of_loader: list[Any] = []  # those that only the loader has
        self._batches: Iterator[LoadedBatch] | None = None  # the rest of the epoch

    def generators(self) -> list[Any]:
        """All the RNGs that the loader is known to use. Their order is a stored format."""
        if self._of_source is None:
            self._of_source = [*GLOBAL, *generators_in(self.source)]
        return self._of_source + self._of_loader

    def release(self) -> None:
        """Drop the epoch's iterator, and with it the workers."""
        self._batches, self.idle = None, False

    def run(self, steps: int | None) -> Iterator[Any]:
        """One epoch, or as many as it takes to have given `steps` batches."""
        current, self.idle = self.current, False
        current.passes = current.passes or 0
        try:
            while steps is None or current.done < steps:
                if self._batches is None:
                    current.at_opening = self._snapshot()
                    self._open()
                    self._begin_epoch()
                if (batch := self._next()) is not None:
                    self.latest = batch
                    yield batch.share
                    continue
                if steps is not None and not current.in_pass:
                    raise UsageError(
                        f"The loader gave no batch, with {steps - current.done} of {steps} steps "
                        "to go. Pass a function that makes a new, non-empty loader."
                    )
                self._next_epoch()
                current.passes, current.in_pass, current.layout = current.passes + 1, 0, {}
                self._batches = current.at_opening = current.at_start = None
                self._record_counts()
                if steps is None:
                    break
        finally:
            if self._batches is not None:
                self._next_epoch()
            self.idle = current.done == steps or (steps is None and self._batches is None)
            # Whoever else iterates over a loader takes its persistent workers.
            if not self.idle or getattr(self.loader, "persistent_workers", False):
                self.release()

    def catch_up(self, saved: Bookmark) -> None:
        """Fast-forward to `saved`. With an indexed loader, that usually loads no example."""
        restore(self.generators(), saved.at_origin)
        for _ in range(saved.passes or 0):
            self.reader.skip(self._open())
        restore(self.generators(), saved.at_opening or saved.at_present)
        saved = saved.fitted_to(self._open())
        self.set_epoch(saved)
        restore(self.generators(), saved.at_start)
        # A 0.2.0 position identifies an indexed batch by its contents, which one rank can reread.
        by_contents = saved.last is None and loaders.is_indexed(self.loader)
        age = (saved.passes or 0) if saved.age is None else saved.age
        age *= getattr(self.loader, "persistent_workers", False)
        reread = by_contents and self.reader.plan.sharing is None and not age
        self.current = Bookmark(saved.done - saved.in_pass, saved.at_origin, passes=saved.passes)
        self.current.at_opening = saved.at_opening or saved.at_present
        self._begin_epoch(Resume(saved.in_pass, saved.at_workers, age, reread))
        self.current.age = age
        for number in range(1, saved.in_pass + 1):
            if number == saved.in_pass and saved.at_last:
                self.restore(saved.at_last)
            if (batch := self._next()) is None:
                raise not_resumable("The loader's epoch ends before the saved position")
            digest = sketch(batch.share) if reread else [] if by_contents else batch.digest
            if number == 1 and not resemble(digest, saved.sketch):
                raise not_resumable("The loader's epoch begins with a different batch than it did")
        if saved.in_pass:
            if not resemble(self.current.last or [], saved.last or []):
                raise not_resumable("The loader does not give its last batch again")
            self.restore(saved.at_present)

    def restore(self, states: Snapshot | None) -> None:
        """Set the generators in the middle of an epoch, as every rank must."""
        restore(self.generators(), states)
        self.reader.rejoin()

    def set_epoch(self, saved: Bookmark) -> None:
        """Give the sampler the epoch that it had at `saved`."""
        if saved.epoch is not None:
            loaders.set_epoch(self.loader, saved.epoch)
        elif saved.passes and saved.last is not None:
            loaders.set_epoch(self.loader, saved.passes)

    def _next_epoch(self) -> None:
        """Advance the sampler's epoch, unless the loop or the sampler itself has done so."""
        epoch, passes = self.current.epoch, self.current.passes or 0
        if loaders.epoch_of(self.loader) == epoch:
            loaders.set_epoch(self.loader, (passes if epoch is None else epoch) + 1)

    def _record_counts(self) -> None:
        self.current.epoch = loaders.epoch_of(self.loader)
        self.current.age = pool_of(self.loader, self.reader.plan).age

    def _snapshot(self) -> Snapshot | None:
        is_list = type(self.loader) in (list, tuple)  # uses no RNG, and its epochs may be short
        return None if is_list else snapshot(self.generators())

    def _begin_epoch(self, resume: Resume | None = None) -> None:
        self.current.at_start = self._snapshot()
        self._record_counts()
        self._batches = self.reader.read(self.loader, resume)
        if self.upload is not None and self.reader.plan.split is None:
            self._batches = prefetched(self.loader, self._batches, self.upload)

    def _next(self) -> LoadedBatch | None:
        assert self._batches is not None
        current = self.current
        before = None if loaders.has_fixed_order(self.loader) else snapshot(GLOBAL)
        if (batch := next(self._batches, None)) is not None:
            current.sketch = current.sketch if current.in_pass else batch.digest
            current.done, current.in_pass = current.done + 1, current.in_pass + 1
            current.at_last, current.last, current.at_workers = before, batch.digest, batch.workers
        return batch

    def _open(self) -> Any:
        if (loader := self.reader.loader()) is not self.loader:
            self.loader, self._of_loader = loader, []
            known = self.generators()
            found = [] if loader is self.source else generators_in(loader)
            if loaders.is_indexed(loader):
                found += example_generators(self.loader.dataset, self.loader.collate_fn)
            self._of_loader = list({id(g): g for g in found if g not in known}.values())
        return loader
