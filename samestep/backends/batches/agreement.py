"""Checks that the ranks split the same batches, since some shuffles cannot be shared.

Ranks may augment the same rows differently, so unequal batches alone prove nothing.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep._errors import UsageError
from samestep._warnings import warn
from samestep.backends.batches.messages import from_all
from samestep.backends.batches.parts import Part, take_apart
from samestep.backends.batches.splitting import Splitter
from samestep.distributed.collectives import Group
from samestep.state.trees import leaves, map_tensors

Columns = dict[str, list[Any]]  # by place, something for each row

_FIRST_ROWS = 32
_MAX_ROWS, _MAX_BATCHES, _MAX_BYTES = 4096, 64, 256 << 20  # how far to read ahead when in doubt
_ENOUGH_TO_IDENTIFY = 16  # so many values without a repeat are no labels


def checked(group: Group, splitter: Splitter, batches: Iterator[Any]) -> tuple[list[Any], bool]:
    """The batches that it had to read, and whether the ranks seem to have the same rows in them.

    Raises:
        UsageError: on every rank, if ranks have the same rows in different places.
    """
    read = list(itertools.islice(batches, 1))
    sketch = {
        part.place: [_sketch(row) for row in _rows(part, _FIRST_ROWS)]
        for batch in read
        for part in splitter.columns(take_apart(batch))
    }
    first, *others = from_all(group, sketch, "first batch")
    if all(_resemble(first, other) for other in others):
        return read, True

    read = [map_tensors(Tensor.clone, batch) for batch in read]  # a loader may reuse its memory
    size = sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves(read) if is_dense(leaf))
    rows = max((part.length for b in read for part in splitter.columns(take_apart(b))), default=1)
    more = min(_MAX_BATCHES, _MAX_ROWS // max(rows, 1), _MAX_BYTES // max(size, 1))
    read += [map_tensors(Tensor.clone, batch) for batch in itertools.islice(batches, more)]
    hashes: Columns = {}
    for batch in read:
        for part in splitter.columns(take_apart(batch)):
            hashes.setdefault(part.place, []).extend(map(_hash, _rows(part, _MAX_ROWS)))
    first, *others = from_all(group, hashes, "first batches")
    for rank, other in enumerate(others, start=1):
        if _reordered(first, other):
            raise UsageError(
                f"The loader gives its rows in one order on rank 0 and in another on rank {rank}, "
                "so an epoch would repeat some and miss others. It was shuffled beforehand, or by "
                "a generator that cannot be reached. Seed that shuffle alike on all ranks."
            )
    warn(
        "The loader gives each rank other batches, of which that rank keeps only its share. "
        "Unless they are the same rows, augmented differently, seed the data alike on all ranks, "
        "or pass sharded=True."
    )
    return read, False


def _resemble(first: Columns, other: Columns) -> bool:
    """Whether all is equal, or some column follows rank 0's from row to row."""
    if first == other:
        return True
    for place in first.keys() & other.keys():
        ours, theirs = np.array(first[place]), np.array(other[place])
        if len(ours) == len(theirs) and len(set(ours)) > 1:
            noise = ours.var() / 100 if ours.dtype.kind == "f" else 0
            if np.square(ours - theirs, dtype=float).mean() <= noise:
                return True
    return False


def _reordered(first: Columns, other: Columns) -> bool:
    examples, theirs = (list(zip(*ranks.values(), strict=False)) for ranks in (first, other))
    in_place = {example for example, twin in zip(examples, theirs, strict=False) if example == twin}
    if set(examples) & set(theirs) - in_place:
        return True
    # Augmentation hides whole examples, but may leave a column that identifies them.
    return any(
        len(set(column)) == len(column) >= _ENOUGH_TO_IDENTIFY
        and column != other.get(place)
        and 2 * len(set(column) & set(other.get(place, ()))) >= len(column)
        for place, column in first.items()
    )


def _rows(column: Part, limit: int) -> list[Any]:
    value = column.value
    if column.kind == "list":
        return list(value)[:limit]
    if not is_dense(value):
        return []
    return list(value.detach().cpu()[:limit] if isinstance(value, Tensor) else value[:limit])


def is_dense(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not (value.is_nested or value.is_meta)
    return isinstance(value, np.ndarray)


def _sketch(row: Any) -> float:
    """For floats, a number that a little noise moves only a little. Otherwise a hash."""
    if isinstance(row, Tensor) and is_dense(row) and row.is_floating_point():
        return float(row.detach().cpu().double().mean().nan_to_num(0, 0, 0))
    if isinstance(row, np.ndarray | np.generic) and row.dtype.kind == "f":
        return float(np.nan_to_num(row.sum(), posinf=0, neginf=0))
    return _hash(row)


def _hash(row: Any) -> int:
    total = 0
    for _, leaf in leaves(row):
        if isinstance(leaf, Tensor) and is_dense(leaf):
            flat = leaf.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind != "O":
            total = zlib.crc32(leaf.tobytes(), total)
        elif isinstance(leaf, str | bytes | int | float):
            total = zlib.crc32(ascii(leaf).encode(), total)
    return total
