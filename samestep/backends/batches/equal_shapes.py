"""Replicas that record their steps must record one graph, and so need shares of equal shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from samestep._errors import UsageError
from samestep.backends.batches.digests import shapes_in
from samestep.backends.batches.splitting import Splitter
from samestep.state.trees import map_tensors

_UNEQUAL = (
    "The ranks' shares of a batch have tensors of unequal shapes, but these replicas must all run "
    "one graph. Pad to one length, with the examples first, or pass a split= that does."
)


def equal_share(shares: Iterable[Any], rank: int) -> Any:
    """`rank`'s, of the shares of all ranks."""
    shares = list(shares)
    if any(shapes_in(share) != shapes_in(shares[0]) for share in shares[1:]):
        raise UsageError(_UNEQUAL)
    return shares[rank]


def copied(value: Any) -> Any:
    """The same tensors in new containers, for a function that may edit what it is given."""
    return map_tensors(lambda tensor: tensor, value)


def collate_equally(collate: Callable[[Any], Any], rank: int, ranks: int, examples: Any) -> Any:
    """A rank's own examples collated, or if that pads them unequally, its cut of the whole."""
    shapes = []
    if isinstance(examples, list):  # or else a dataset's `__getitems__` has collated them
        shares = [collate(copied(examples[r.start : r.stop])) for r in runs(len(examples), ranks)]
        if (shapes := list(map(shapes_in, shares))) == shapes[:1] * ranks:
            return shares[rank]
    whole, splitter = collate(examples), Splitter()
    size = splitter.count(whole)
    share = equal_share((splitter.cut(whole, rows) for rows in runs(size, ranks)), rank)
    lengths = [{place: shape[0] for place, shape in s.items()} for s in (shapes_in(share), *shapes)]
    if size % ranks or lengths[1:] != lengths[:-1] or (shapes and size != len(examples)):
        raise UsageError(_UNEQUAL)
    return share


def runs(size: int, ranks: int) -> list[range]:
    """The rows of each rank."""
    return [range(size * rank // ranks, size * (rank + 1) // ranks) for rank in range(ranks)]
