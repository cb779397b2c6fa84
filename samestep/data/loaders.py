"""What can be learned of a loader without reading it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

from samestep.data.digests import sketch

LoaderSource = Callable[[], Iterable[Any]] | Iterable[Any]

#: Datasets that only hold their examples, so that reading one runs no code of the user's.
IN_MEMORY = (data.TensorDataset, Tensor, np.ndarray, list, tuple, range)
_PLAIN_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    list,
    range,
)


def open_loader(source: LoaderSource) -> Iterable[Any]:
    """The loader itself, whether `source` is one or makes one."""
    return source() if callable(source) else source


def length_of(values: Any) -> int | None:
    """`len`, if `values` has one."""
    try:
        return len(values)
    except (TypeError, NotImplementedError):
        return None


def is_indexed(loader: Any) -> bool:
    """Whether torch makes each batch by collating the examples at a sampler's indices."""
    methods = ("__iter__", "_get_iterator", "_index_sampler")
    return (
        all(getattr(type(loader), name, None) is getattr(data.DataLoader, name) for name in methods)
        and not isinstance(loader.dataset, data.IterableDataset)
        and loader.batch_sampler is not None
    )


def sampler_of(loader: Iterable[Any]) -> Any:
    """What picks the rows of a `DataLoader`, if `loader` is one."""
    if not isinstance(loader, data.DataLoader):
        return None
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return sampler.sampler if type(sampler) is data.BatchSampler else sampler


def has_fixed_order(loader: Any) -> bool:
    """Whether an epoch's order takes nothing more from the global RNGs once it has begun."""
    plain = is_indexed(loader) and type(sampler_of(loader)) in _PLAIN_SAMPLERS
    return plain or type(loader) in (list, tuple)


def layout_of(loader: Any) -> dict[str, Any]:
    """What a position in an epoch depends on, besides the order."""
    if type(loader) in (list, tuple):
        return {"number of batches": len(loader), "data": sketch(loader[:1])}
    if not isinstance(loader, data.DataLoader):
        return {}
    size = getattr(loader.batch_sampler, "batch_size", None)
    dataset = loader.dataset
    stored: list[Any] = []
    while type(dataset) is data.Subset:
        stored.append(np.asarray(dataset.indices))
        dataset = dataset.dataset
    if type(dataset) in IN_MEMORY:
        stored.append(dataset[:16] if isinstance(dataset, list | tuple) else dataset)
    return {
        "batch size": size if isinstance(size, int) else None,
        "number of examples": length_of(loader.dataset) if is_indexed(loader) else None,
        "data": sketch([getattr(values, "tensors", values) for values in stored]),
    }


def epoch_of(loader: Any) -> int | None:
    """The number that its `set_epoch` was last given, if that shows."""
    epochs = (getattr(holder, "epoch", None) for holder in _epoch_holders(loader))
    return next((epoch for epoch in epochs if isinstance(epoch, int)), None)


def set_epoch(loader: Any, epoch: int) -> None:
    """Call each `set_epoch` that decides the loader's order."""
    for holder in _epoch_holders(loader):
        holder.set_epoch(epoch)


def _epoch_holders(loader: Any) -> list[Any]:
    holders = [loader]
    if isinstance(loader, data.DataLoader):
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        holders += [loader.dataset if is_stream else loader.sampler, loader.batch_sampler]
        holders += [getattr(loader.batch_sampler, "sampler", None)]
    return list({id(holder): holder for holder in holders if hasattr(holder, "set_epoch")}.values())
