"""One pass for evaluation, in which no example may be dropped or refused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from samestep.backends.batches.loaders import LoaderSource
from samestep.backends.batches.passes import Passes
from samestep.backends.batches.plans import ReadPlan


class Padded:
    """This rank's share of each batch. A rank that is left none repeats the last example.

    With `same_size`, that example also fills a short share, which then needs no graph of its own.

    Attributes:
        sizes: for each share so far, its rows and how many of those are real, if they are known.
        latest: the same for the share that was read last.
    """

    def __init__(self, source: LoaderSource, plan: ReadPlan, same_size: bool) -> None:
        self._source, self._plan, self._same_size = source, plan, same_size
        self._most = 0
        self.sizes: list[tuple[int, int] | None] = []
        self.latest: tuple[int, int] | None = None

    def measure(self) -> int:
        """Read all batches, for a device that must know their number and size beforehand."""
        if isinstance(self._source, Iterator):  # that serves one pass
            self._source = list(self._source)
        return sum(1 for _ in self)

    def again(self) -> Padded:
        """Itself, for use as the function that makes a loader."""
        return self

    def __iter__(self) -> Iterator[Any]:
        plan = self._plan._replace(same_shapes=False, same_padding=False, pick=self._rows)
        passes = Passes(self._source, plan)
        for number, read in enumerate(passes.read(passes.loader())):
            self.latest = None if read.size is None else (len(read.rows), len(self._own(read.size)))
            self.sizes[number : number + 1] = [self.latest]
            yield read.share

    def _own(self, size: int) -> range:
        each = -(-size // self._plan.ranks)
        return range(size)[self._plan.rank * each :][:each]

    def _rows(self, size: int) -> Sequence[int]:
        own = self._own(size)
        self._most = max(self._most, -(-size // self._plan.ranks))
        lacking = (self._most if self._same_size else 1) - len(own)
        return [*own, *[size - 1] * lacking] if lacking > 0 and size else own
