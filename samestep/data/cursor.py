"""Goes through a loader's passes, notes how to come to each place again, and comes there.

A shuffle is repeated by giving the random generators the states that they had as its pass began.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from samestep._errors import UsageError
from samestep.data import loaders
from samestep.data.digests import resemble, sketch
from samestep.data.epochs import Epochs
from samestep.data.generators import generators_in
from samestep.data.indices import crew_of
from samestep.data.prefetch import prefetched
from samestep.data.read_plan import LoadedBatch, Resume
from samestep.data.workers import generators_of_examples
from samestep.utils.rng import GLOBAL, Snapshot, restore, snapshot


@dataclasses.dataclass
class Bookmark:
    """All that is saved. `passes` and what follows need a sight of the loader."""

    done: int = 0  # batches since the run began
    at_origin: Snapshot | None = None
    ranks: int | None = None  # of the run that saved it
    at_present: Snapshot | None = None  # only from a load until the run has caught up
    at_last: Snapshot | None = None  # before the last batch was read, unless its order was settled
    last: list[float] | None = None  # that batch's mark, which 0.2.0 did not keep
    alone: bool = False  # the loader ran in a process of its own, where no loop draws
    passes: int | None = None  # those that are complete
    in_pass: int = 0  # batches of the next one
    at_opening: Snapshot | None = None  # before its loader was made
    at_start: Snapshot | None = None  # before that was iterated over
    sketch: list[float] = dataclasses.field(default_factory=list)  # its first batch's mark
    epoch: int | None = None  # of its sampler
    age: int | None = None  # as in `Resume`
    at_workers: Sequence[str | None] = ()
    layout: dict[str, Any] = dataclasses.field(default_factory=dict)
    spent: bool = False  # it has no batch left

    def fitted_to(self, loader: Any, only_size: bool = False) -> Bookmark:
        """Refuse a loader in which this is another place, unless the next pass can begin."""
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
    """The error for a loader that cannot be brought to a saved place."""
    return UsageError(
        f"{evidence}, so resuming would skip or repeat rows. Keep the loader's data and batch "
        "size, and shuffle it by a seeded generator of its own. Or load the rest of the run "
        "without the batches, which then start a new pass."
    )


class Cursor:
    """A run's place in its loader.

    Attributes:
        loader: the one that is being read, if it is in sight.
        latest: the batch that it gave last.
        idle: its run has given all its steps, and another can go on from there.
    """

    passes: Epochs
    latest: LoadedBatch

    def __init__(self, source: Any) -> None:
        self.source, self.place, self.idle = source, Bookmark(), False
        self.loader: Any = None
        self.upload: Callable[[Any], Any] | None = None
        self._own: list[Any] | None = None  # the generators, with the source's
        self._loaders: list[Any] = []  # the further ones of the loader
        self._reads: Iterator[LoadedBatch] | None = None  # the rest of the pass

    def generators(self) -> list[Any]:
        """All that the loader is known to draw from. Their order is a stored format."""
        if self._own is None:
            self._own = [*GLOBAL, *generators_in(self.source)]
        return self._own + self._loaders

    def release(self) -> None:
        """Let go of the pass, and so of its workers."""
        self._reads, self.idle = None, False

    def run(self, steps: int | None) -> Iterator[Any]:
        """One pass, or as many as it takes to have given `steps` batches."""
        place, self.idle = self.place, False
        place.passes = place.passes or 0
        try:
            while steps is None or place.done < steps:
                if self._reads is None:
                    place.at_opening = self._snapshot()
                    self._open()
                    self._begin_pass()
                if (read := self._next()) is not None:
                    self.latest = read
                    yield read.share
                    continue
                if steps is not None and not place.in_pass:
                    raise UsageError(
                        f"The loader gave no batch, with {steps - place.done} of {steps} steps to "
                        "go. Pass a function that makes a new, non-empty loader."
                    )
                self._next_epoch()
                place.passes, place.in_pass, place.layout = place.passes + 1, 0, {}
                self._reads = place.at_opening = place.at_start = None
                self._note_counts()
                if steps is None:
                    break
        finally:
            if self._reads is not None:
                self._next_epoch()
            self.idle = place.done == steps or (steps is None and self._reads is None)
            # Whoever else iterates over a loader takes its persistent workers.
            if not self.idle or getattr(self.loader, "persistent_workers", False):
                self.release()

    def catch_up(self, saved: Bookmark) -> None:
        """Come to `saved`. Of an indexed loader, that loads nothing as a rule."""
        restore(self.generators(), saved.at_origin)
        for _ in range(saved.passes or 0):
            self.passes.skip(self._open())
        restore(self.generators(), saved.at_opening or saved.at_present)
        saved = saved.fitted_to(self._open())
        self.set_epoch(saved)
        restore(self.generators(), saved.at_start)
        # A position of 0.2.0 knows an indexed batch by its contents, which one rank can reread.
        by_contents = saved.last is None and loaders.is_indexed(self.loader)
        age = (saved.passes or 0) if saved.age is None else saved.age
        age *= getattr(self.loader, "persistent_workers", False)
        reread = by_contents and self.passes.plan.sharing is None and not age
        self.place = Bookmark(saved.done - saved.in_pass, saved.at_origin, passes=saved.passes)
        self.place.at_opening = saved.at_opening or saved.at_present
        self._begin_pass(Resume(saved.in_pass, saved.at_workers, age, reread))
        self.place.age = age
        for number in range(1, saved.in_pass + 1):
            if number == saved.in_pass and saved.at_last:
                self.restore(saved.at_last)
            if (read := self._next()) is None:
                raise not_resumable("The loader's pass ends before the saved place")
            mark = sketch(read.share) if reread else [] if by_contents else read.mark
            if number == 1 and not resemble(mark, saved.sketch):
                raise not_resumable("The loader's pass begins with another batch than it did")
        if saved.in_pass:
            if not resemble(self.place.last or [], saved.last or []):
                raise not_resumable("The loader does not give its last batch again")
            self.restore(saved.at_present)

    def restore(self, states: Snapshot | None) -> None:
        """Set the generators in the middle of a pass, as every rank must."""
        restore(self.generators(), states)
        self.passes.rejoin()

    def set_epoch(self, saved: Bookmark) -> None:
        """Give the sampler the epoch that it had there."""
        if saved.epoch is not None:
            loaders.set_epoch(self.loader, saved.epoch)
        elif saved.passes and saved.last is not None:
            loaders.set_epoch(self.loader, saved.passes)

    def _next_epoch(self) -> None:
        """A sampler that the loop has moved on, or that moves itself on, is left alone."""
        epoch, passes = self.place.epoch, self.place.passes or 0
        if loaders.epoch_of(self.loader) == epoch:
            loaders.set_epoch(self.loader, (passes if epoch is None else epoch) + 1)

    def _note_counts(self) -> None:
        self.place.epoch = loaders.epoch_of(self.loader)
        self.place.age = crew_of(self.loader, self.passes.plan).age

    def _snapshot(self) -> Snapshot | None:
        is_list = type(self.loader) in (list, tuple)  # which draws nothing, and may be short
        return None if is_list else snapshot(self.generators())

    def _begin_pass(self, resume: Resume | None = None) -> None:
        self.place.at_start = self._snapshot()
        self._note_counts()
        self._reads = self.passes.read(self.loader, resume)
        if self.upload is not None and self.passes.plan.split is None:
            self._reads = prefetched(self.loader, self._reads, self.upload)

    def _next(self) -> LoadedBatch | None:
        assert self._reads is not None
        place, before = self.place, None if loaders.is_settled(self.loader) else snapshot(GLOBAL)
        if (read := next(self._reads, None)) is not None:
            place.sketch = place.sketch if place.in_pass else read.mark
            place.done, place.in_pass = place.done + 1, place.in_pass + 1
            place.at_last, place.last, place.at_workers = before, read.mark, read.workers
        return read

    def _open(self) -> Any:
        if (loader := self.passes.loader()) is not self.loader:
            self.loader, self._loaders = loader, []
            known = self.generators()
            found = [] if loader is self.source else generators_in(loader)
            if loaders.is_indexed(loader):
                found += generators_of_examples(self.loader.dataset, self.loader.collate_fn)
            self._loaders = list({id(g): g for g in found if g not in known}.values())
        return loader
