"""Finds the examples in a batch, and gives each rank its share of them.

A list may hold one item for each example, or one field of all examples in each item. The arrays
beside it, the loader and the batches before it tell which. If nothing does, it is refused.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from samestep._errors import UsageError
from samestep.backends.batches.parts import Part, form_of, rows_of, take_apart

Reading = Literal["examples", "fields"]

_OR_SHARD = "or give each rank its own data and pass sharded=True."


class Splitter:
    """Splits the batches of one loader."""

    def __init__(self, loader: Iterable[Any], ranks: int) -> None:
        self._ranks = ranks
        self._size: int | None = None
        self._collated = False  # by torch, whose only lists of examples hold strings
        if isinstance(loader, DataLoader):
            self._size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
            self._collated = loader.collate_fn is default_collate
        self._readings: dict[str, Reading] = {}  # of lists, by place
        self._shared: dict[str, int] = {}  # the lengths of what held no examples, by place

    def columns(self, batch: Part) -> list[Part]:
        """The parts that have a row or an item for each example."""
        fields = list(self._opened(batch.fields()))
        if batch.kind == "list" and fields == [batch]:
            self._readings[batch.place] = "fields" if self._is_fields(batch) else "examples"
            if self._readings[batch.place] == "examples":
                return [batch]
            fields = list(self._opened([batch]))
        sizes = self._sizes(fields)
        return [column for part in fields for column in self._columns_in(part, sizes)]

    def share(self, batch: Any, rank: int) -> Any:
        """The examples of `rank`, with all that belongs to no example."""

        def rows(part: Part) -> slice:
            count, left_over = divmod(part.length, self._ranks)
            if left_over:
                raise UsageError(
                    f"A batch of {part.length} cannot be split evenly among {self._ranks} ranks "
                    f"(at {part.place}). Use a batch size that is a multiple of {self._ranks}, "
                    "with drop_last=True for a short last batch."
                )
            return slice(rank * count, (rank + 1) * count)

        return self._cut(batch, rows)

    def pick(self, batch: Any, examples: list[int], count: int) -> Any:
        """The same for these of a batch's `count` examples, which may repeat."""

        def rows(part: Part) -> list[int]:
            each, left_over = divmod(part.length, count)
            if left_over:
                raise UsageError(
                    f"{part.place} has {part.length} rows in a batch of {count}, so they cannot "
                    "be matched with examples. Keep it out of the batch."
                )
            return [example * each + row for example in examples for row in range(each)]

        return self._cut(batch, rows)

    def _cut(self, batch: Any, rows: Callable[[Part], slice | list[int]]) -> Any:
        whole = take_apart(batch)
        columns = set(self.columns(whole))

        def cut(part: Part) -> Any:
            if part in columns:
                return rows_of(part, rows(part))
            return part.rebuilt(cut) if part.kind in ("record", "list") else part.value

        if not columns and whole.kind == "record" and _hides_items(whole):
            raise UsageError(
                f"batch is a {type(batch).__name__}, in which no examples can be found. Give "
                f"tensors, arrays or lists in its place, {_OR_SHARD}"
            )
        return cut(whole)

    def _opened(self, parts: Iterable[Part]) -> Iterator[Part]:
        """`parts`, with each list that is known to hold fields replaced by them."""
        for part in parts:
            known = self._collated or self._readings.get(part.place) == "fields"
            if part.kind == "list" and part.items and known and not self._is_ragged(part):
                yield from self._opened(f for child in part.children for f in child.fields())
            else:
                yield part

    def _is_ragged(self, part: Part) -> bool:
        return part.place != "batch" and not self._collated and len(_lengths(part.arrays())) > 1

    def _is_fields(self, batch: Part) -> bool:
        """Whether a batch that is a list is like `(x, y)`, and not like `[first, second, ...]`."""
        inner = [field for child in batch.children for field in child.fields()]
        lengths = _lengths(inner)
        if not inner or self._readings.get(batch.place) == "examples":
            return False
        if isinstance(batch.value, tuple) and batch.length == 2:
            return True
        if self._size == batch.length:
            return lengths == {self._size}
        if self._size in lengths:
            return True
        divisible = all(length % self._ranks == 0 for length in lengths)
        if len(lengths) == 1 and batch.length % self._ranks == 0 and _holds_records(batch):
            first = batch.children[0]
            arrays = list(first.arrays())
            if _has_scalar(first) or (batch.length > 2 and not divisible):  # a label, say
                return False
            if batch.length > 2 and not (arrays[1:] and any(map(_row_shape, arrays))):
                raise _two_readings(batch, min(lengths))
        if isinstance(batch.value, tuple):
            return True
        if len(lengths) == 1:
            return batch.length <= 2 or any(part.kind == "array" for part in inner)
        return batch.length % self._ranks > 0 or (batch.length == 2 and divisible)

    def _sizes(self, fields: list[Part]) -> set[int]:
        """The numbers of rows that stand for the whole batch."""
        arrays = [part for part in fields if part.kind == "array"]
        lists = [part for part in fields if part.kind == "list" and part.length]
        firm = [part for part in arrays if part.firm]
        if firm:
            return self._sizes_of(firm)
        tensors = [part for part in arrays if isinstance(part.value, Tensor) and part.length > 1]
        for part in tensors:  # an object's, such as the nodes and edges of graphs
            if part.length != tensors[0].length:
                raise _two_sizes(tensors[0], part)
        if self._size is not None and self._size in _lengths(fields):
            return {self._size}
        if arrays:
            return {self._commonest(arrays + [p for p in lists if p.length in _lengths(arrays)])}
        if known := [part for part in lists if self._readings.get(part.place) == "examples"]:
            return _lengths(known)
        holders = [part for part in lists if any(part.arrays())]
        if not holders:
            return {self._commonest(lists)} if lists else set()

        rows = _lengths(array for part in holders for array in part.arrays())
        count = self._commonest(holders) if len(rows) > 1 else holders[0].length
        alike = [part for part in lists if part.length == count]
        if self._size in rows or all(map(_is_pair, alike + holders)):
            return rows
        if len(rows) > 1:
            return {count}
        if len(alike) == 1 or count % self._ranks or _lengths(holders) != {count}:
            return rows
        if min(rows) % self._ranks or len({form_of(part.value[0]) for part in alike}) > 1:
            return {count}
        raise _two_readings(holders[0], min(rows))

    def _sizes_of(self, tensors: list[Part]) -> set[int]:
        # One row is for broadcasting. More rows than examples are so many for each example,
        # or else a second batch of the same kind, such as one without labels.
        if 1 in (tensors[0].length, self._size) and 1 in _lengths(tensors):
            return _lengths(tensors)  # one example with its boxes, say, which cannot be split
        for part in () if self._collated else tensors:
            if self._size and part.length > self._size and _row_shape(part)[:1] == (self._size,):
                raise UsageError(
                    f"{part.place} has the batch size, {self._size}, in its second dimension and "
                    f"not in its first. Put the examples first (batch_first=True), {_OR_SHARD}"
                )
        tensors = [part for part in tensors if part.length > 1] or tensors
        least = min(tensors, key=lambda part: part.length)
        forms = {_row_shape(part) for part in tensors if part.length == least.length} - {()}
        sizes = {
            part.length
            for part in tensors
            if part.length % max(least.length, 1) == 0 or _row_shape(part) in forms
        }
        for part in tensors:
            if part.length not in sizes:
                raise _two_sizes(least, part)
        return sizes

    def _commonest(self, parts: list[Part]) -> int:
        (length, votes), *others = Counter(part.length for part in parts).most_common()
        if others and others[0][1] == votes:
            first, second = (
                next(p for p in parts if p.length == n) for n in (length, others[0][0])
            )
            raise _two_sizes(first, second)
        return length

    def _columns_in(self, part: Part, sizes: set[int]) -> Iterator[Part]:
        inner = [field for child in part.children for field in child.fields()]
        has_tensors = any(array.firm for array in part.arrays())
        is_metadata = not has_tensors and self._shared.get(part.place) == part.length
        fits = part.length in sizes and not is_metadata
        if part.kind == "array":
            if fits or (part.firm and any(part.length % n == 0 for n in sizes if n > 1)):
                yield part
            elif part.firm and part.length > 1:
                raise UsageError(
                    f"{part.place} has {part.length} rows in a batch of {min(sizes)}, so they "
                    f"cannot be matched with examples. Keep it out of the batch, {_OR_SHARD}"
                )
            else:
                self._shared[part.place] = part.length
            return
        reading = self._readings.get(part.place)
        fields_fit = _fields_fit(part, sizes)
        if fits and fields_fit and reading is None and not _is_pair(part):
            raise _two_readings(part, part.length)
        if fits and (reading == "examples" or not fields_fit):
            self._readings[part.place] = "examples"
            yield part
        elif fields_fit or has_tensors:
            if not fits:
                self._readings[part.place] = "fields"
            for field in inner:
                yield from self._columns_in(field, sizes)
        else:
            self._shared[part.place] = part.length


def _lengths(parts: Iterable[Part]) -> set[int]:
    return {part.length for part in parts}


def _row_shape(tensor: Part) -> tuple[int, ...]:
    is_regular = not getattr(tensor.value, "is_nested", True)
    return tuple(tensor.value.shape[1:]) if is_regular else ()


def _is_pair(part: Part) -> bool:
    """Two tensors with as many rows, such as two views of each image."""
    tensors = [child for child in part.children if child.firm and child.kind == "array"]
    return part.length == len(tensors) == 2 and len(_lengths(tensors)) == 1


def _fields_fit(part: Part, sizes: set[int]) -> bool:
    inner = [field for child in part.children for field in child.fields()]
    return bool(inner) and all(it.length in sizes or _fields_fit(it, sizes) for it in inner)


def _holds_records(part: Part) -> bool:
    """Whether its items are alike, and each has arrays in fields of its own."""
    keys = {(*child.items, *child.attributes) for child in part.children}
    return len(keys) == 1 and all(c.kind == "record" and any(c.arrays()) for c in part.children)


def _has_scalar(record: Part) -> bool:
    return len(record.items) < record.length or any(c.kind == "whole" for c in record.children)


def _hides_items(record: Part) -> bool:
    return not record.length and hasattr(record.value, "__len__") and len(record.value) > 0


def _two_sizes(first: Part, second: Part) -> UsageError:
    return UsageError(
        f"{first.place} has {first.length} rows but {second.place} has {second.length}, so the "
        "batch's examples cannot be told apart. Put what varies in length in a list with an item "
        f"for each example, keep what all examples share out of the batch, {_OR_SHARD}"
    )


def _two_readings(part: Part, rows: int) -> UsageError:
    return UsageError(
        f"{part.place} may be {part.length} examples, or {part.length} fields of {rows} examples. "
        f"Stack the examples in one tensor, put the fields in a dict, {_OR_SHARD}"
    )
