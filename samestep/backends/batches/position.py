"""How far a run of batches has come, and how to come there again.

A shuffle is repeated by giving the random generators the states that they had as its pass began.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from samestep._errors import UsageError
from samestep._warnings import warn
from samestep.backends.batches.agreement import is_dense
from samestep.backends.batches.generators import (
    GLOBAL,
    Snapshot,
    generators_in,
    pack,
    restore,
    snapshot,
    unpack,
)
from samestep.backends.batches.passes import Passes
from samestep.state.trees import leaves


@dataclasses.dataclass
class _Place:
    """All that is saved. `passes` and the three after it need a sight of the loader."""

    done: int = 0  # batches since the run began
    at_origin: Snapshot | None = None
    at_present: Snapshot | None = None  # only from a load until the run has caught up
    passes: int | None = None  # those that are complete
    in_pass: int = 0  # batches of the next one
    at_opening: Snapshot | None = None  # before its loader was made
    at_start: Snapshot | None = None  # before that was iterated over
    sketch: list[float] = dataclasses.field(default_factory=list)  # of its first batch


class Position:
    """Counts batches as they are given. After a load, it first skips those that were.

    Attributes:
        loader: the one that is being read, if it is in sight.
    """

    def __init__(self, source: object, ranks: int = 1, sharded: bool = False) -> None:
        self.loader: Iterable[Any] | None = None
        self._source, self._shards = source, ranks if sharded else 1
        self._own: list[Any] | None = None  # the generators, with the source's
        self._loaders: list[Any] = []  # the further ones of the loader
        self._place = _Place()

    @property
    def done(self) -> int:
        """The batches given since the run began."""
        return self._place.done

    @property
    def in_pass(self) -> int:
        """Those of them that belong to the current pass, if that is in sight."""
        return self._place.in_pass

    def state(self) -> dict[str, Any]:
        """Numbers and host tensors."""
        place = self._place
        present = place.at_present or snapshot(self._generators())
        place = dataclasses.replace(place, at_present=present, at_origin=place.at_origin or present)
        packed = {k: pack(v) if k.startswith("at_") else v for k, v in vars(place).items()}
        return {"shards": self._shards, **packed}

    def parse(self, state: Mapping[str, Any]) -> _Place:
        """Raise a `ValueError` unless this run can go on from `state`."""
        if state["shards"] != self._shards:
            raise ValueError(
                f"The data was in {state['shards']} shard(s), and is now in {self._shards}. "
                "With sharded=True, a position holds only for the same number of ranks."
            )
        names = (field.name for field in dataclasses.fields(_Place))
        values: Any = {k: unpack(state[k]) if k.startswith("at_") else state[k] for k in names}
        return _Place(**values)

    def load(self, state: Mapping[str, Any]) -> None:
        """Have the run go on from `state`."""
        self._place = self.parse(state)

    def through(self, passes: Passes, steps: int | None) -> Iterator[Any]:
        """One pass, or as many as it takes to have given `steps` batches."""
        saved = self._place
        if saved.passes is None:
            yield from self._from_origin(self._passes(passes, steps), steps)
            return
        if (not saved.in_pass) if steps is None else saved.done >= steps:
            return
        self._place = _Place(saved.done - saved.in_pass, saved.at_origin, passes=saved.passes)
        restore(self._generators(), saved.at_origin)
        for _ in range(saved.passes):
            passes.skip(self._opened(passes))
        restore(self._generators(), saved.at_opening or saved.at_present)
        batches = self._passes(passes, steps, saved.at_start)
        if saved.in_pass:
            _skip(batches, saved.in_pass)
            restore(self._generators(), saved.at_present)
            same_place = (self._place.passes, self.done) == (saved.passes, saved.done)
            if not (same_place and _resemble(self._place.sketch, saved.sketch)):
                _warn("It gives other batches than it did, so some may be repeated or missed.")
        yield from batches

    def over(self, batches: Iterator[Any], steps: int | None) -> Iterator[Any]:
        """For `batches` that begin with the run's first, and whose passes are out of sight."""
        return self._from_origin(self.counted(batches), steps)

    def counted(self, batches: Iterable[Any]) -> Iterator[Any]:
        """For `batches` that already go on from here, and whose passes are out of sight."""
        self._place = _Place(self.done, self._place.at_origin or snapshot(self._generators()))
        for batch in batches:
            self._place.done += 1
            yield batch

    def _from_origin(self, batches: Iterator[Any], steps: int | None) -> Iterator[Any]:
        saved, generators = self._place, self._generators()
        if steps is not None and saved.done >= steps:
            return
        restore(generators, saved.at_origin)
        self._place = _Place(at_origin=snapshot(generators))
        if saved.done:
            _skip(batches, 1)
            early = snapshot(generators)
            _skip(batches, saved.done - 1)
            if snapshot(generators) not in (early, (saved.at_present or [])[: len(early)]):
                _warn("It shares a generator with the loop, so its order may not be what it was.")
            restore(self._generators(), saved.at_present)
        yield from batches

    def _passes(
        self, passes: Passes, steps: int | None, at_start: Snapshot | None = None
    ) -> Iterator[Any]:
        place = self._place
        place.passes = place.passes or 0
        while steps is None or place.done < steps:
            loader = self._begin_pass(passes, at_start)
            at_start = None
            for batch in passes.whole(loader, None if steps is None else steps - place.done):
                if not place.in_pass:
                    place.sketch = _sketch(batch)
                share = passes.share(batch)
                place.done += 1
                place.in_pass += 1
                yield share
            if place.done == steps:  # the pass may have more, for a run that goes further
                return
            if steps is not None and not place.in_pass:
                raise UsageError(
                    f"The loader gave no batch, with {steps - place.done} of {steps} steps to go. "
                    "Pass a function that makes a new, non-empty loader."
                )
            place.passes += 1
            place.in_pass, place.at_opening, place.at_start = 0, None, None
            if steps is None:
                return

    def _begin_pass(self, passes: Passes, at_start: Snapshot | None) -> Iterable[Any]:
        if type(self.loader) in (list, tuple):  # which draw nothing, and may be one batch long
            return self._opened(passes)
        self._place.at_opening = snapshot(self._generators())
        loader = self._opened(passes)
        restore(self._generators(), at_start)
        self._place.at_start = snapshot(self._generators())
        return loader

    def _opened(self, passes: Passes) -> Iterable[Any]:
        if (loader := passes.loader()) is not self.loader:
            self.loader, self._loaders = loader, []
            known = self._generators()
            found = [] if loader is self._source else generators_in(loader)
            self._loaders = [generator for generator in found if generator not in known]
        return loader

    def _generators(self) -> list[Any]:
        if self._own is None:
            self._own = [*GLOBAL, *generators_in(self._source)]
        return self._own + self._loaders


def _skip(batches: Iterator[Any], count: int) -> None:
    deque(itertools.islice(batches, count), maxlen=0)


def _warn(trouble: str) -> None:
    warn(
        f"The loader could not be resumed exactly. {trouble} Keep its data and its batch size, "
        "and shuffle it by a seeded generator of its own."
    )


def _sketch(batch: Any) -> list[float]:
    """A few numbers that depend on what is in `batch` and on its order, but hardly on rounding."""
    numbers: list[float] = []
    for _, leaf in itertools.islice(leaves(batch), 16):
        if isinstance(leaf, str | int):
            numbers.append(zlib.crc32(ascii(leaf).encode()))
        elif type(leaf) is np.ndarray or (type(leaf) is Tensor and _is_plain(leaf)):
            flat = leaf.reshape(-1)
            sample = flat[:: len(flat) // 1024 + 1]
            sample = sample.detach().float().numpy() if isinstance(sample, Tensor) else sample
            if sample.dtype.kind in "biuf":
                finite = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0)
                numbers.append(float(np.sum(finite * np.cos(np.arange(finite.size)))))
    return numbers


def _is_plain(tensor: Tensor) -> bool:
    unusual = tensor.is_complex() or tensor.is_quantized
    return tensor.is_cpu and is_dense(tensor) and not unusual


def _resemble(ours: list[float], theirs: list[float]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return all(math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-4) for a, b in pairs)
