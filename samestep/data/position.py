"""How far a run of batches has come: what is saved of that, and how a run goes on from it."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from samestep.data import loaders
from samestep.data.cursor import Bookmark, Cursor, not_resumable
from samestep.data.digests import resemble, sketch
from samestep.data.epochs import Epochs
from samestep.utils.rng import GLOBAL, pack, put_back, restore, snapshot, unpack

# By a tensor of each state that is still held, so that a run which is handed one rereads nothing.
_cursors = WeakIdKeyDictionary()


class Position:
    """Counts batches as they are given. After a load, it first skips those that were."""

    def __init__(self, source: Any, ranks: int = 1, sharded: bool = False) -> None:
        self.cursor, self._shards = Cursor(source), ranks if sharded else 1
        self._ranks = ranks
        self._peeked: list[Any] = []
        self._giver: Cursor | None = None  # of the state that was loaded

    @property
    def done(self) -> int:
        """The batches given since the run began."""
        return self.cursor.place.done

    def given(self, steps: int | None) -> int:
        """How many of `steps` batches, or of one pass's, have been given."""
        return (steps is None and self.cursor.place.in_pass) or self.done

    def length(self) -> int | None:
        """The batches in a pass, if the loader knows."""
        with put_back(self.cursor.generators()):  # a sampler may draw to count
            loader = self.cursor.loader
            return loaders.length_of(self._peek() if loader is None else loader)

    def state(self) -> dict[str, Any]:
        """Numbers and host tensors."""
        place, loader = self.cursor.place, self.cursor.loader
        present = place.at_present or snapshot(self.cursor.generators())
        values = vars(place) | {"at_present": present, "at_origin": place.at_origin or present}
        values["ranks"] = place.ranks or self._ranks
        if loader is not None and place.in_pass:
            spent = loaders.is_settled(loader) and len(loader) == place.in_pass
            values |= {"layout": loaders.layout_of(loader), "spent": spent}
        state = {k: pack(v) if k.startswith("at_") else v for k, v in values.items()}
        _cursors[state["at_present"]] = self.cursor
        return {"shards": self._shards, **state}

    def parse(self, state: Mapping[str, Any]) -> Bookmark:
        """Raise a `ValueError` unless this run can go on from `state`."""
        if state["shards"] != self._shards:
            raise ValueError(
                f"The data was in {state['shards']} shard(s), and is now in {self._shards}. "
                "With sharded=True, a position holds only for the same number of ranks."
            )
        names = vars(Bookmark()).keys() & state.keys()
        values: Any = {k: unpack(state[k]) if k.startswith("at_") else state[k] for k in names}
        place = Bookmark(**values)
        if place.layout and not self._stands_at(_cursors.get(state["at_present"]), place):
            place.fitted_to(self._peek(), only_size=not self._peeked)
        return place

    def load(self, state: Mapping[str, Any]) -> None:
        """Have the run go on from `state`."""
        self.cursor.place, self._giver = self.parse(state), _cursors.get(state["at_present"])

    def through(
        self, passes: Epochs, steps: int | None, upload: Callable[[Any], Any] | None = None
    ) -> Iterator[Any]:
        """One pass, or as many as it takes to have given `steps` batches."""
        cursor, saved, giver, self._giver = self.cursor, self.cursor.place, self._giver, None
        passes.opened = self._peeked if passes.source is cursor.source else []
        cursor.passes, cursor.upload = passes, upload
        if passes.plan.rank and saved.ranks not in (None, self._ranks):  # keep this rank's own
            for states in (saved.at_present, None if saved.done else saved.at_origin):
                (states or [])[: len(GLOBAL)] = snapshot(GLOBAL)
        if saved.passes is None:
            yield from self._from_origin(cursor.run(steps), steps)
            return
        if (not saved.in_pass) if steps is None else saved.done >= steps:
            return
        if giver and self._stands_at(giver, saved) and giver.passes.plan == passes.plan:
            cursor = self.cursor = copy.copy(giver)
            giver.release()
            cursor.place = dataclasses.replace(saved, at_present=None)
            cursor.set_epoch(saved)
            restore(cursor.generators(), saved.at_present)
        else:
            cursor.catch_up(saved)
        yield from cursor.run(steps)

    def over(self, batches: Iterator[Any], steps: int | None) -> Iterator[Any]:
        """For `batches` that begin with the run's first, and whose passes are out of sight."""

        def marked() -> Iterator[Any]:
            place, before = self.cursor.place, snapshot(GLOBAL)
            for batch in batches:
                place.done, place.at_last, place.last = place.done + 1, before, sketch(batch)
                yield batch
                before = snapshot(GLOBAL)

        return self._from_origin(marked(), steps)

    def counted(self, batches: Iterable[Any]) -> Iterator[Any]:
        """For `batches` that already go on from here, and that other processes read."""
        origin = self.cursor.place.at_origin or snapshot(self.cursor.generators())
        place = self.cursor.place = Bookmark(self.done, origin, alone=True)
        for batch in batches:
            place.done += 1
            yield batch

    def _stands_at(self, giver: Cursor | None, place: Bookmark) -> bool:
        is_alike = giver is not None and giver.idle and giver.source is self.cursor.source
        return bool(giver and is_alike and giver.place.done == place.done)

    def _peek(self) -> Any:
        """The loader. It is kept for the run, unless making it drew random numbers."""
        if self._peeked:
            return self._peeked[0]
        with put_back(generators := self.cursor.generators()):
            before, loader = snapshot(generators), loaders.open_loader(self.cursor.source)
            self._peeked += [loader] if snapshot(generators) == before else []
        return loader

    def _from_origin(self, batches: Iterator[Any], steps: int | None) -> Iterator[Any]:
        saved, generators = self.cursor.place, self.cursor.generators()
        if steps is not None and saved.done >= steps:
            return
        restore(generators, saved.at_origin)
        place = self.cursor.place = Bookmark(at_origin=snapshot(generators))
        _skip(batches, saved.done if saved.alone else min(saved.done, 1))
        if saved.done and not saved.alone:
            early = snapshot(generators)
            if saved.done > 1:
                _skip(batches, saved.done - 2)
                restore(GLOBAL, saved.at_last)
                _skip(batches, 1)
            if saved.last and place.passes is None:
                same = resemble(place.last or [], saved.last)
            else:
                same = snapshot(generators) in (early, (saved.at_present or [])[: len(early)])
            if not same:
                raise not_resumable("The loader, read from its start, gives other batches")
            restore(self.cursor.generators(), saved.at_present)
        yield from batches


def _skip(batches: Iterator[Any], count: int) -> None:
    deque(itertools.islice(batches, count), maxlen=0)
