"""The one rule by which a whole batch is cut.

Tensors, arrays and lists of examples are cut along their first dimension, which must agree.
Tuples, mappings, dataclasses and collated lists hold fields. Anything else is refused.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from samestep._errors import UsageError
from samestep.data.batch_tree import BatchNode, form_of, rows_of, take_apart
from samestep.data.digests import checksum
from samestep.utils.trees import attributes_of

_OR_SPLIT = "or pass split=fn, where fn(batch, rank, world_size) gives a rank's share."


def require_rows_of_examples(loader: Any, rows: int | None) -> None:
    """Refuse a first batch whose first dimension is not what its `DataLoader` has collated."""
    size = loader.batch_size if isinstance(loader, DataLoader) else None
    if size not in (None, 1, rows) and loader.collate_fn is not default_collate:
        raise UsageError(
            f"The loader's batch_size is {size}, but its collate function gave {rows} rows, so "
            "cutting them may cut through examples. Give tensors or lists with a row for each "
            f"example, {_OR_SPLIT}"
        )


class BatchSplitter:
    """Cuts the batches of one pass over `loader`.

    Attributes:
        is_ragged: the last batch had a list with tensors for each example, whose shapes may differ.
    """

    def __init__(self, loader: Iterable[Any] = ()) -> None:
        self._collated = getattr(loader, "collate_fn", None) is default_collate
        members = attributes_of(loader).values()  # a wrapper's, such as a progress bar's
        self._wraps = any(
            isinstance(m, DataLoader) and m.collate_fn is default_collate for m in members
        )
        self._batch_size = getattr(loader, "batch_size", None)
        self._first: dict[str, tuple[Any, int]] | None = None  # its columns, with their checksums
        self._constant: set[str] | None = None  # the places of those that every batch has had
        self._unread = loader if isinstance(loader, list | tuple) else None
        self._is_stream, self.is_ragged = self._unread is None, False
        self._lists_examples = False  # a batch of this pass has been a list of them

    def count(self, batch: Any) -> int:
        """How many examples the pass's next batch has."""
        first, *others = columns = self._columns(take_apart(batch))
        for other in others:
            if other.length != first.length:
                raise UsageError(
                    f"{first.place} has {first.length} rows but {other.place} has {other.length}, "
                    "so the batch cannot be cut into examples. Give each a row for each example, "
                    f"with fields in a tuple or a dict, {_OR_SPLIT}"
                )
        if self._is_stream:
            self._compare(columns)
        self.is_ragged = any(part.kind == "list" and any(part.arrays()) for part in columns)
        return first.length

    def cut(self, batch: Any, rows: Sequence[int]) -> Any:
        """Some examples of a batch that has been counted."""
        whole = take_apart(batch)
        columns = self._columns(whole)
        for other in self._unread or ():  # a list shows its constants before anything trains
            self._compare(self._columns(take_apart(other)))
            if self._constant == set():
                break
        self._unread = None
        if self._constant and len(self._constant) < len(columns):
            raise UsageError(
                f"{min(self._constant)} is one object that comes with every batch, so it may "
                f"belong to no example. Keep it out of the batch, {_OR_SPLIT}"
            )
        picks = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)

        def cut(part: BatchNode) -> Any:
            if part in columns:
                return rows_of(part, picks)
            return part.value if part.kind == "whole" else part.rebuilt(cut)

        return cut(whole)

    def _compare(self, columns: list[BatchNode]) -> None:
        if self._first is None:  # a loader may fill one buffer again and again
            self._first = {part.place: (part.value, checksum(part.value)) for part in columns}
            return
        first, suspects = self._first, self._first if self._constant is None else self._constant
        self._constant = {
            part.place
            for part in columns
            if part.place in suspects
            and part.value is first[part.place][0]
            and checksum(part.value) == first[part.place][1]
        }

    def _columns(self, batch: BatchNode) -> list[BatchNode]:
        if not (columns := list(self._columns_in(batch))):
            raise UsageError(
                f"No examples can be found in a batch, a {type(batch.value).__name__}. Give "
                f"tensors, arrays or lists with a row for each, {_OR_SPLIT}"
            )
        return columns

    def _columns_in(self, part: BatchNode) -> Iterator[BatchNode]:
        value = part.value
        if part.kind == "array" or (part.kind == "list" and self._holds_examples(part)):
            yield part
        elif isinstance(value, Sequence | Mapping) or dataclasses.is_dataclass(value):
            for child in part.children:
                yield from self._columns_in(child)
        elif part.kind != "whole":
            raise UsageError(
                f"{part.place} is a {type(value).__name__}, and only its owner knows how to cut "
                f"that into examples. Use a tuple, a dict or a dataclass, {_OR_SPLIT}"
            )

    def _holds_examples(self, part: BatchNode) -> bool:
        if not part.items:  # strings or numbers, which torch collates into tuples too
            return part.length > 0
        if isinstance(part.value, tuple) or self._collated:
            return False
        # A collated list is known without its loader if its items are unlike, or it is `[x, y]`.
        lengths = [child.length for child in part.children if isinstance(child.value, Tensor)]
        is_even = lengths == lengths[:1] * part.length != []
        if is_even and self._wraps:
            return False
        is_short = (
            is_even and part.length <= 3 and not part.length == self._batch_size != lengths[0]
        )
        is_alike = len(set(map(form_of, part.value)) - {None}) <= 1
        if part.place != "batch":
            return is_alike
        self._lists_examples |= is_alike and not is_short  # then a short last batch does too
        return is_alike and self._lists_examples
