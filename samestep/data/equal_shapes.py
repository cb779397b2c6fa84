"""Shares of equal shapes, for replicas that must record one graph and for portable masks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from samestep._errors import UsageError
from samestep.data.batch_tree import take_apart
from samestep.data.digests import checksum, shapes_in
from samestep.data.read_plan import LoadedBatch, ReadPlan
from samestep.data.splitting import BatchSplitter
from samestep.utils.trees import map_tensors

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


def collate_equally(
    collate: Callable[[Any], Any], rank: int, ranks: int, required: bool, examples: Any
) -> Any:
    """A rank's own examples collated, or if that pads them unequally, its cut of the whole.

    Where no such cut can be made, they stay unequal, unless equal shapes are `required`.
    """
    shares = []
    if isinstance(examples, list):  # or else a dataset's `__getitems__` has collated them
        shares = [collate(copied(examples[r.start : r.stop])) for r in runs(len(examples), ranks)]
    if (shapes := list(map(shapes_in, shares))) and shapes == shapes[:1] * ranks:
        return shares[rank]
    whole, splitter = collate(examples), BatchSplitter()
    try:
        size = splitter.count(whole)
        share = equal_share((splitter.cut(whole, rows) for rows in runs(size, ranks)), rank)
        lengths = [
            {place: shape[0] for place, shape in s.items()} for s in (shapes_in(share), *shapes)
        ]
        if size % ranks or lengths[1:] != lengths[:-1] or (shapes and size != len(examples)):
            raise UsageError(_UNEQUAL)
    except UsageError:
        if required or not shares:
            raise
        return shares[rank]
    return share


def out_of_line(read: LoadedBatch, plan: ReadPlan, moved: Any) -> list[Tensor]:
    """The tensors in `moved`, which is `read.share`, whose rows are not this rank's examples."""

    def tensors(batch: Any) -> list[Tensor]:
        arrays = (part.value for part in take_apart(batch).arrays())
        return [array for array in arrays if isinstance(array, Tensor) and not array.is_nested]

    if plan.split is None:
        return [tensor for tensor in tensors(moved) if len(tensor) != len(read.rows)]
    dense = (whole for whole in tensors(read.whole) if whole.layout is torch.strided)
    own = {checksum(whole.tensor_split(plan.ranks)[plan.rank]) for whole in dense}
    pairs = zip(tensors(read.share), tensors(moved), strict=True)
    return [tensor for on_host, tensor in pairs if checksum(on_host) not in own]


def runs(size: int, ranks: int) -> list[range]:
    """The rows of each rank."""
    return [range(size * rank // ranks, size * (rank + 1) // ranks) for rank in range(ranks)]
