"""The records that the other modules share: how a rank reads a loader, and what it gets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from samestep._errors import UsageError
from samestep.distributed.collectives import Group

Split = Callable[[Any, int, int], Any]


class Sharing(NamedTuple):
    """The ranks that split each batch between them."""

    group: Group
    collectives: Callable[[], int]  # how many the group has run so far


class ReadPlan(NamedTuple):
    """How a rank reads a loader. The default gives the batches as they are.

    Attributes:
        seeded: each example of a `DataLoader` is loaded under a seed of its own.
        same_shapes: the ranks' shares of a batch must have equal shapes.
        same_padding: a share is padded as the whole batch would be, where that can be done.
        pick: maps the size of a batch to this rank's rows, in place of an equal share.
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
        per_rank, left_over = divmod(count, self.ranks)
        if left_over:
            raise UsageError(
                f"A batch of {count} cannot be split evenly among {self.ranks} ranks. Use a batch "
                f"size that is a multiple of {self.ranks}, with drop_last=True for a short last "
                "batch, or pass split=."
            )
        return range(self.rank * per_rank, (self.rank + 1) * per_rank)


class LoadedBatch(NamedTuple):
    """One batch of an epoch.

    Attributes:
        digest: a few numbers by which a resumed run recognizes the batch.
        size: the examples in the whole batch, if they were counted.
        rows: those of them that are in `share`.
        workers: the RNG states of the loader's workers after this batch.
        whole: the batch that `split=` was given.
    """

    share: Any
    digest: list[float]
    size: int | None = None
    rows: Sequence[int] = ()
    workers: Sequence[str | None] = ()
    whole: Any = None


class Resume(NamedTuple):
    """Where an epoch resumes.

    Attributes:
        skipped: the batches that were given already, which need no share.
        workers: the workers' RNG states after the last of those.
        age: the epochs that persistent workers had begun before this one.
        reread: the skipped batches must be loaded again.
    """

    skipped: int
    workers: Sequence[str | None]
    age: int
    reread: bool
