"""How a rank is to read a loader, and what it gets of each batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from samestep._errors import UsageError
from samestep.distributed.collectives import Group

Split = Callable[[Any, int, int], Any]


class Sharing(NamedTuple):
    """The ranks that split each batch between them."""

    group: Group
    collectives: Callable[[], int]  # how many it has run


class ReadPlan(NamedTuple):
    """The default gives a loader's batches as they are.

    Attributes:
        seeded: each example of a `DataLoader` is loaded under a seed of its own.
        same_shapes: the ranks' shares of a batch must have equal shapes.
        same_padding: a share is padded as the whole batch would be, where that can be done.
        pick: for the size of a batch, this rank's rows, in place of an equal share.
    """

    sharing: Sharing | None = None
    split: Split | None = None
    seeded: bool = False
    same_shapes: bool = False
    same_padding: bool = False
    pick: Callable[[int], Sequence[int]] | None = None

    @property
    def rank(self) -> int:
        return 0 if self.sharing is None else self.sharing.group.rank

    @property
    def ranks(self) -> int:
        return 1 if self.sharing is None else self.sharing.group.world_size

    def rows(self, count: int) -> Sequence[int]:
        """This rank's rows of a batch of `count` examples."""
        if self.pick is not None:
            return self.pick(count)
        each, left_over = divmod(count, self.ranks)
        if left_over:
            raise UsageError(
                f"A batch of {count} cannot be split evenly among {self.ranks} ranks. Use a batch "
                f"size that is a multiple of {self.ranks}, with drop_last=True for a short last "
                "batch, or pass split=."
            )
        return range(self.rank * each, (self.rank + 1) * each)


class LoadedBatch(NamedTuple):
    """One batch of a pass.

    Attributes:
        mark: a few numbers by which a resumed run knows the batch again.
        size: the examples in the whole batch, if they were counted.
        rows: those of them that are in `share`.
        workers: the RNG states of the loader's workers after this batch.
        whole: what `split=` made the share of.
    """

    share: Any
    mark: list[float]
    size: int | None = None
    rows: Sequence[int] = ()
    workers: Sequence[str | None] = ()
    whole: Any = None


class Resume(NamedTuple):
    """Where a pass goes on.

    Attributes:
        skipped: the batches that were given already, which need no share.
        workers: as in the last of their `LoadedBatch`s.
        age: the passes that persistent workers had begun before this one.
        reread: they are to be loaded again.
    """

    skipped: int
    workers: Sequence[str | None]
    age: int
    reread: bool
