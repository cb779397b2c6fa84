"""Checks that all ranks load the same data, since each takes only its share of it."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, strided
from torch.utils.weak import WeakIdKeyDictionary

from samestep._errors import UsageError
from samestep.data.digests import checksum, checksums
from samestep.data.loaders import length_of
from samestep.data.workers import read_twice
from samestep.distributed.collectives import Group
from samestep.distributed.objects import all_gather_json, broadcast_json
from samestep.utils.rng import snapshot
from samestep.utils.trees import tensors_in

_END = object()
_MAX_BYTES = 1 << 18  # beyond which reading an example costs less than pickling the dataset
_audited = WeakIdKeyDictionary()  # each dataset's `_pickle_checksum` as its last epoch ended


def audited(group: Group, batches: Iterator[Any], can_sync: Callable[[], bool]) -> Iterator[Any]:
    """`batches`. The ranks compare the first, and the 2nd, 4th, 8th... if `can_sync()`."""
    for number, batch in enumerate(itertools.chain(batches, [_END]), start=1):
        due = number == 1 or (number.bit_count() == 1 and can_sync())
        if due and not _agree(group, checksum(batch)):
            raise _refusal(f"The loader's batch {number} differs between the ranks")
        if batch is not _END:
            yield batch


def shared_indices(
    group: Group, loader: Any, batches: Iterator[Any], can_sync: Callable[[], bool]
) -> Iterator[Any]:
    """A batch sampler's `batches`, in rank 0's order."""
    order = [list(batch) for batch in itertools.islice(batches, 1)]
    if not _agree(group, checksum(order)):  # the sampler has an RNG that we did not find
        size = length_of(loader.dataset) or 0
        order += map(list, itertools.islice(batches, size))
        order = _rank0_order(group, order, size)
    key = loader.dataset if type(loader.dataset).__weakrefoffset__ else loader
    _require_same_dataset(group, loader, key, order[0][:8] if order else [])
    yield from audited(group, itertools.chain(order, batches), can_sync)
    _audited[key] = _pickle_checksum(loader.dataset)


def same_rng_states(group: Group, generators: list[Any]) -> bool:
    return _agree(group, zlib.crc32(repr(snapshot(generators)).encode()))


def require_indices_used(group: Group, loader: Any, share: Any, indices: list[Any]) -> None:
    """Refuse a dataset that has given all ranks one `share`, because it ignores their indices."""
    pairs = [x[:2] for x in tensors_in(share) if x.layout is strided and not x.is_nested and x.ndim]
    # In dummy data all rows are equal, so equal shares prove nothing.
    is_uniform = pairs and all(len(x) == 2 and checksum(x[0]) == checksum(x[1]) for x in pairs)
    if _agree(group, None if is_uniform or not indices else checksum(share)):
        with contextlib.closing(read_twice(loader, indices, checksums)) as reads:
            if not _agree(group, next(reads) == next(reads) or None):
                raise UsageError(
                    "The dataset gives a different example each time, whatever the index, so all "
                    "ranks would train on the same. Make it an IterableDataset, or pass split=."
                )


def _rank0_order(group: Group, order: list[list[Any]], size: int) -> list[list[Any]]:
    order = [[row.item() if hasattr(row, "item") else row for row in batch] for batch in order]
    rows = list(itertools.chain(*order))
    sendable = len(order) <= size and all(isinstance(row, int | str) for row in rows)
    is_epoch = bool(order) and len(set(rows)) > size - len(order[0]) >= size / 2
    if not _agree(group, (is_epoch or checksum(sorted(rows))) if sendable else None):
        raise _refusal("The loader's sampler picks other rows on each rank")
    first: list[list[Any]] = broadcast_json(group, order, "indices")
    return first


def _require_same_dataset(group: Group, loader: Any, key: Any, rows: list[Any]) -> None:
    pickled = _pickle_checksum(loader.dataset)
    is_unchanged = key in _audited and _audited[key] in (None, pickled)
    own = [length_of(loader.dataset), is_unchanged or pickled]
    lengths, pickles = map(set, zip(*all_gather_json(group, own, "dataset"), strict=True))
    if len(lengths) > 1:
        raise _refusal("The loader's dataset has another length on each rank")
    if rows and (len(pickles) > 1 or None in pickles):
        with contextlib.closing(read_twice(loader, rows, checksums)) as reads:
            if not any(_same_example(group, reads) for _ in rows):
                raise _refusal(f"The dataset's example {rows[0]} differs between the ranks")
    _audited[key] = None


def _same_example(group: Group, reads: Iterator[list[int]]) -> bool:
    """What differs between one rank's two reads is augmentation, and does not count."""
    if _agree(group, first := next(reads)):
        return True
    steady = [a if a == b else None for a, b in zip(first, next(reads), strict=False)]
    by_leaf = zip(*all_gather_json(group, steady, "example"), strict=False)
    return all(None in leaf or len(set(leaf)) == 1 for leaf in by_leaf)


def _agree(group: Group, value: Any) -> bool:
    first, *others = all_gather_json(group, value, "batches")
    return first is not None and all(other == first for other in others)


def _refusal(difference: str) -> UsageError:
    return UsageError(
        f"{difference}, so taking a share of each batch would miss rows or repeat them. If each "
        "rank has data of its own, pass sharded=True. Otherwise seed whatever shuffles or makes "
        "the data alike on all ranks."
    )


class _ChecksumPickler(pickle.Pickler):
    """Keeps only the checksum of a pickle, so it also accepts local classes and functions."""

    def __init__(self) -> None:
        self.total = self._size = 0
        super().__init__(types.SimpleNamespace(write=self._add))

    def _add(self, block: bytes) -> None:
        self.total, self._size = zlib.crc32(block, self.total), self._size + len(block)
        if self._size > _MAX_BYTES:
            raise OverflowError

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray) and value.dtype != object:
            return checksum(value)
        if isinstance(value, type | types.FunctionType) and "<" in value.__qualname__:
            cells = getattr(getattr(value, "__getitem__", value), "__closure__", None) or ()
            return [cell.cell_contents for cell in cells if cell.cell_contents is not value]
        return None


def _pickle_checksum(dataset: Any) -> int | None:
    """Equal on ranks whose datasets pickle alike, which then need not compare an example."""
    try:
        (pickler := _ChecksumPickler()).dump(dataset)
    except Exception:  # whatever the user's objects raise
        return None
    return pickler.total
