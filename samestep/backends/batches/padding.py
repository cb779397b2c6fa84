"""One pass for evaluation, in which no example may be dropped or refused."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from samestep._errors import UsageError
from samestep.backends.batches.parts import take_apart
from samestep.backends.batches.passes import (
    LoaderSource,
    Passes,
    SharedPasses,
    Sharing,
    is_sharded,
)
from samestep.backends.batches.splitting import Splitter


class Padded:
    """This rank's share of each batch, whose last example is repeated to make the shares equal.

    With `same_size`, a short batch is also filled to the size of the others, and needs no graph
    of its own.

    Attributes:
        counts: the real examples in each batch so far. None where there was no need to find out.
        rows: the examples in the latest share.
    """

    def __init__(self, source: LoaderSource, sharing: Sharing | None, same_size: bool) -> None:
        self._source, self._sharing, self._same_size = source, sharing, same_size
        self._rank = 0 if sharing is None else sharing.group.rank
        self._ranks = 1 if sharing is None else sharing.group.world_size
        self.counts: list[int | None] = []
        self.rows: int | None = None

    def measure(self) -> int:
        """Read all batches, for a device that must know their number and size beforehand."""
        if isinstance(self._source, Iterator):  # that serves one pass
            self._source = list(self._source)
        return sum(1 for _ in self)

    def again(self) -> Padded:
        """Itself, for use as the function that makes a loader."""
        return self

    def __iter__(self) -> Iterator[Any]:
        source, sharing = self._source, self._sharing
        passes = Passes(source) if sharing is None else SharedPasses(source, sharing)
        loader = passes.loader()
        if sharing is not None and is_sharded(loader):
            raise UsageError(
                "backend.evaluate divides the examples among the ranks itself. Give it a loader "
                "of all of them, without a DistributedSampler."
            )
        splitter = passes.splitter or Splitter(loader, 1)
        for number, batch in enumerate(passes.whole(loader, None)):
            count = self._count(splitter, batch)
            self.counts[number : number + 1] = [count]
            if count is None:
                self.rows = None
                yield batch
                continue
            least = (self.rows or 0) if self._same_size else 0
            rows = self.rows = max(least, -(-count // self._ranks))
            picks = [
                min(row, count - 1) for row in range(self._rank * rows, (self._rank + 1) * rows)
            ]
            yield batch if picks == list(range(count)) else splitter.pick(batch, picks, count)

    def _count(self, splitter: Splitter, batch: Any) -> int | None:
        must_know = self._ranks > 1 or self._same_size
        try:
            count = min((part.length for part in splitter.columns(take_apart(batch))), default=0)
        except UsageError:
            if must_know:
                raise
            return None
        if not count and must_know:
            raise UsageError(
                f"No examples can be found in a batch, a {type(batch).__name__}. Give tensors, "
                "arrays or lists with a row for each."
            )
        return count or None
