"""How far a run of batches has come: saving that position, and resuming from it."""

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
from samestep.data.epochs import EpochReader
from samestep.utils.rng import GLOBAL, pack, put_back, restore, snapshot, unpack

# Who saved each live state, by one of its tensors. A run that loads it can take over that cursor.
_cursors = WeakIdKeyDictionary()


class Position:
    """Counts batches as they are given. After a load, it first skips those that were."""

    def __init__(self, source: Any, ranks: int = 1, sharded: bool = False) -> None:
        self.cursor, self._shards = Cursor(source), ranks if sharded else 1
        self._ranks = ranks
        self._peeked: list[Any] = []
        self._saver: Cursor | None = None  # the cursor that saved the loaded state

    @property
    def done(self) -> int:
        """The batches given since the run began."""
        return self.cursor.current.done

    def given(self, steps: int | None) -> int:
        """How many of `steps` batches, or of one epoch's, have been given."""
        return (steps is None and self.cursor.current.in_pass) or self.done

    def length(self) -> int | None:
        """The batches in an epoch, if the loader knows."""
        with put_back(self.cursor.generators()):  # a sampler may draw to count
            loader = self.cursor.loader
            return loaders.length_of(self._peek() if loader is None else loader)

    def state(self) -> dict[str, Any]:
        """The bookmark, as numbers and host tensors."""
        current, loader = self.cursor.current, self.cursor.loader
        present = current.at_present or snapshot(self.cursor.generators())
        values = vars(current) | {"at_present": present, "at_origin": current.at_origin or present}
        values["ranks"] = current.ranks or self._ranks
        if loader is not None and current.in_pass:
            spent = loaders.has_fixed_order(loader) and len(loader) == current.in_pass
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
        saved = Bookmark(**values)
        if saved.layout and not self._is_idle_at(_cursors.get(state["at_present"]), saved):
            saved.fitted_to(self._peek(), only_size=not self._peeked)
        return saved

    def load(self, state: Mapping[str, Any]) -> None:
        """Have the run go on from `state`."""
        self.cursor.current, self._saver = self.parse(state), _cursors.get(state["at_present"])

    def iterate(
        self, reader: EpochReader, steps: int | None, upload: Callable[[Any], Any] | None = None
    ) -> Iterator[Any]:
        """One epoch, or as many as it takes to have given `steps` batches."""
        cursor, saved, saver, self._saver = self.cursor, self.cursor.current, self._saver, None
        reader.opened = self._peeked if reader.source is cursor.source else []
        cursor.reader, cursor.upload = reader, upload
        if reader.plan.rank and saved.ranks not in (None, self._ranks):  # keep this rank's own
            for states in (saved.at_present, None if saved.done else saved.at_origin):
                (states or [])[: len(GLOBAL)] = snapshot(GLOBAL)
        if saved.passes is None:
            yield from self._from_origin(cursor.run(steps), steps)
            return
        if (not saved.in_pass) if steps is None else saved.done >= steps:
            return
        if saver and self._is_idle_at(saver, saved) and saver.reader.plan == reader.plan:
            cursor = self.cursor = copy.copy(saver)
            saver.release()
            cursor.current = dataclasses.replace(saved, at_present=None)
            cursor.set_epoch(saved)
            restore(cursor.generators(), saved.at_present)
        else:
            cursor.catch_up(saved)
        yield from cursor.run(steps)

    def track(self, batches: Iterator[Any], steps: int | None) -> Iterator[Any]:
        """Count `batches`, whose epochs are hidden from us. They start at the run's first batch."""

        def tracked() -> Iterator[Any]:
            current, before = self.cursor.current, snapshot(GLOBAL)
            for batch in batches:
                current.done += 1
                current.at_last, current.last = before, sketch(batch)
                yield batch
                before = snapshot(GLOBAL)

        return self._from_origin(tracked(), steps)

    def counted(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Count `batches`, which start at this position and are read by other processes."""
        origin = self.cursor.current.at_origin or snapshot(self.cursor.generators())
        current = self.cursor.current = Bookmark(self.done, origin, alone=True)
        for batch in batches:
            current.done += 1
            yield batch

    def _is_idle_at(self, saver: Cursor | None, saved: Bookmark) -> bool:
        if saver is None or not saver.idle:
            return False
        return saver.source is self.cursor.source and saver.current.done == saved.done

    def _peek(self) -> Any:
        """The loader. It is kept for the run, unless making it drew random numbers."""
        if self._peeked:
            return self._peeked[0]
        with put_back(generators := self.cursor.generators()):
            before, loader = snapshot(generators), loaders.open_loader(self.cursor.source)
            self._peeked += [loader] if snapshot(generators) == before else []
        return loader

    def _from_origin(self, batches: Iterator[Any], steps: int | None) -> Iterator[Any]:
        saved, generators = self.cursor.current, self.cursor.generators()
        if steps is not None and saved.done >= steps:
            return
        restore(generators, saved.at_origin)
        current = self.cursor.current = Bookmark(at_origin=snapshot(generators))
        _skip(batches, saved.done if saved.alone else min(saved.done, 1))
        if saved.done and not saved.alone:
            early = snapshot(generators)
            if saved.done > 1:
                _skip(batches, saved.done - 2)
                restore(GLOBAL, saved.at_last)
                _skip(batches, 1)
            if saved.last and current.passes is None:
                same = resemble(current.last or [], saved.last)
            else:
                same = snapshot(generators) in (early, (saved.at_present or [])[: len(early)])
            if not same:
                raise not_resumable("The loader, read from its start, gives other batches")
            restore(self.cursor.generators(), saved.at_present)
        yield from batches


def _skip(batches: Iterator[Any], count: int) -> None:
    deque(itertools.islice(batches, count), maxlen=0)
