"""Cuts a whole batch into the ranks' shares, and checks that those have equal shapes.

Tensors, arrays and lists of examples are cut along their first dimension, which must agree.
Tuples, mappings, dataclasses and collated lists hold fields. Anything else is refused.
Equal shapes are for replicas that must record one graph, and for portable dropout's masks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from samestep._errors import UsageError
from samestep.data.batch_tree import BatchNode, as_tree, form_of, rows_of, tensor_nodes
from samestep.data.digests import checksum, shapes_in
from samestep.data.read_plan import LoadedBatch, ReadPlan
from samestep.utils.trees import attributes_of, map_tensors

_OR_SPLIT = "or pass split=fn, where fn(batch, rank, world_size) gives a rank's share."
_UNEQUAL = (
    "The ranks' shares of a batch have tensors of unequal shapes, but these replicas must all run "
    "one graph. Pad to one length, with the examples first, or pass a split= that does."
)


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
    """Cuts the batches of one epoch over `loader`.

    Attributes:
        is_ragged: the last batch had a list with tensors for each example, whose shapes may differ.
    """

    def __init__(self, loader: Iterable[Any] = ()) -> None:
        self._collated = getattr(loader, "collate_fn", None) is default_collate
        members = attributes_of(loader).values()  # it may wrap a DataLoader, as tqdm does
        wrapped = (member for member in members if isinstance(member, DataLoader))
        self._wraps_collated = any(inner.collate_fn is default_collate for inner in wrapped)
        self._batch_size = getattr(loader, "batch_size", None)
        self._first: dict[str, tuple[Any, int]] | None = None  # its columns, with their checksums
        self._constant: set[str] | None = None  # the paths of those that every batch has had
        self._unread = loader if isinstance(loader, list | tuple) else None
        self._is_stream, self.is_ragged = self._unread is None, False
        self._lists_examples = False  # a batch of this epoch was a list of examples

    def count(self, batch: Any) -> int:
        """How many examples the epoch's next batch has."""
        first, *others = columns = self._columns(as_tree(batch))
        for other in others:
            if other.length != first.length:
                raise UsageError(
                    f"{first.path} has {first.length} rows but {other.path} has {other.length}, "
                    "so the batch cannot be cut into examples. Give each a row for each example, "
                    f"with fields in a tuple or a dict, {_OR_SPLIT}"
                )
        if self._is_stream:
            self._compare(columns)
        self.is_ragged = any(node.kind == "list" and any(node.arrays()) for node in columns)
        return first.length

    def cut(self, batch: Any, rows: Sequence[int]) -> Any:
        """Some examples of a batch that has been counted."""
        whole = as_tree(batch)
        columns = self._columns(whole)
        for other in self._unread or ():  # a list shows its constants before anything trains
            self._compare(self._columns(as_tree(other)))
            if self._constant == set():
                break
        self._unread = None
        if self._constant and len(self._constant) < len(columns):
            raise UsageError(
                f"{min(self._constant)} is one object that comes with every batch, so it may "
                f"belong to no example. Keep it out of the batch, {_OR_SPLIT}"
            )
        picks = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)

        def cut(node: BatchNode) -> Any:
            if node in columns:
                return rows_of(node, picks)
            return node.value if node.kind == "whole" else node.rebuilt(cut)

        return cut(whole)

    def _compare(self, columns: list[BatchNode]) -> None:
        if self._first is None:  # a loader may fill one buffer again and again
            self._first = {node.path: (node.value, checksum(node.value)) for node in columns}
            return
        first, suspects = self._first, self._first if self._constant is None else self._constant
        self._constant = {
            node.path
            for node in columns
            if node.path in suspects
            and node.value is first[node.path][0]
            and checksum(node.value) == first[node.path][1]
        }

    def _columns(self, batch: BatchNode) -> list[BatchNode]:
        if not (columns := list(self._columns_in(batch))):
            raise UsageError(
                f"No examples can be found in a batch, a {type(batch.value).__name__}. Give "
                f"tensors, arrays or lists with a row for each, {_OR_SPLIT}"
            )
        return columns

    def _columns_in(self, node: BatchNode) -> Iterator[BatchNode]:
        value = node.value
        if node.kind == "array" or (node.kind == "list" and self._holds_examples(node)):
            yield node
        elif isinstance(value, Sequence | Mapping) or dataclasses.is_dataclass(value):
            for child in node.children:
                yield from self._columns_in(child)
        elif node.kind != "whole":
            raise UsageError(
                f"{node.path} is a {type(value).__name__}, and samestep cannot know how to cut "
                f"that into examples. Use a tuple, a dict or a dataclass, {_OR_SPLIT}"
            )

    def _holds_examples(self, node: BatchNode) -> bool:
        if not node.items:  # strings or numbers, which torch collates into tuples too
            return node.length > 0
        if isinstance(node.value, tuple) or self._collated:
            return False
        # Without its loader, a collated list shows by items of unlike forms, or as `[x, y]`.
        lengths = [child.length for child in node.children if isinstance(child.value, Tensor)]
        is_even = lengths == lengths[:1] * node.length != []
        if is_even and self._wraps_collated:
            return False
        has_batch_size = node.length == self._batch_size and lengths[:1] != [node.length]
        is_short = is_even and node.length <= 3 and not has_batch_size
        is_alike = len(set(map(form_of, node.value)) - {None}) <= 1
        if node.path != "batch":
            return is_alike
        self._lists_examples |= is_alike and not is_short  # then a short last batch does too
        return is_alike and self._lists_examples


def equal_share(shares: Iterable[Any], rank: int) -> Any:
    """The share of `rank`, after checking that all `shares` have equal shapes."""
    shares = list(shares)
    if any(shapes_in(share) != shapes_in(shares[0]) for share in shares[1:]):
        raise UsageError(_UNEQUAL)
    return shares[rank]


def shallow_copy(value: Any) -> Any:
    """The same tensors in new containers, for a function that may edit what it is given."""
    return map_tensors(lambda tensor: tensor, value)


def collate_equally(
    collate: Callable[[Any], Any], rank: int, ranks: int, required: bool, examples: Any
) -> Any:
    """A rank's examples collated, or its rows of the whole batch if that pads unequally.

    If the whole batch cannot be cut, the shares stay unequal, unless equal shapes are `required`.
    """
    shares = []
    if isinstance(examples, list):  # or else a dataset's `__getitems__` has collated them
        slices = (examples[rows.start : rows.stop] for rows in row_ranges(len(examples), ranks))
        shares = [collate(shallow_copy(own)) for own in slices]
    if (shapes := list(map(shapes_in, shares))) and shapes == shapes[:1] * ranks:
        return shares[rank]
    whole, splitter = collate(examples), BatchSplitter()
    try:
        size = splitter.count(whole)
        share = equal_share((splitter.cut(whole, rows) for rows in row_ranges(size, ranks)), rank)
        lengths = [{path: n for path, (n, *_) in s.items()} for s in (shapes_in(share), *shapes)]
        if size % ranks or lengths[1:] != lengths[:-1] or (shapes and size != len(examples)):
            raise UsageError(_UNEQUAL)
    except UsageError:
        if required or not shares:
            raise
        return shares[rank]
    return share


def misaligned_tensors(loaded: LoadedBatch, plan: ReadPlan, moved: Any) -> list[Tensor]:
    """The tensors in `moved`, which is `loaded.share`, whose rows are not this rank's examples."""
    tensors = [node.value for node in tensor_nodes(moved)]
    if plan.split is None:
        return [tensor for tensor in tensors if len(tensor) != len(loaded.rows)]
    dense = (n.value for n in tensor_nodes(loaded.whole) if n.value.layout is torch.strided)
    own = {checksum(whole.tensor_split(plan.ranks)[plan.rank]) for whole in dense}
    pairs = zip(tensor_nodes(loaded.share), tensors, strict=True)
    return [tensor for on_host, tensor in pairs if checksum(on_host.value) not in own]


def row_ranges(size: int, ranks: int) -> list[range]:
    """The rows of each rank."""
    return [range(size * rank // ranks, size * (rank + 1) // ranks) for rank in range(ranks)]
