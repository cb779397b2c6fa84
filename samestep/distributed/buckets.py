"""Joins many tensors into a few flat ones, since every collective has a fixed cost."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from samestep.distributed.collectives import Pending

T = TypeVar("T")

BUCKET_BYTES = 25 << 20
#: Begins a collective, given a flat tensor, its entry of `kinds` and a name.
Start = Callable[[Tensor, Any, str], Pending]


def into_buckets(
    items: Iterable[T],
    size: Callable[[T], int],
    kind: Callable[[T], Hashable],
    limit: int = BUCKET_BYTES,
) -> list[list[T]]:
    """Gather items of one kind into runs of about `limit`, in the order that they fill."""
    full: list[list[T]] = []
    filling: dict[Hashable, tuple[list[T], int]] = {}
    for item in items:
        if size(item) >= limit:
            full.append([item])
            continue
        bucket, used = filling.pop(kind(item), ([], 0))
        bucket.append(item)
        if used + size(item) >= limit:
            full.append(bucket)
        else:
            filling[kind(item)] = bucket, used + size(item)
    return full + [bucket for bucket, _ in filling.values()]


def join(tensors: Sequence[Tensor]) -> Tensor:
    """The elements of `tensors` in one vector, each in row-major order."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Undo `join`."""
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def send(
    tensors: Sequence[Tensor], start: Start, name: str, kinds: Sequence[Hashable] | None = None
) -> list[Tensor]:
    """What a collective gives for each tensor, from a few calls that are under way together.

    Tensors share a call if they have one dtype and one of `kinds`. A gather's dimension of
    ranks stays in front of each result.
    """
    results = dict(_finish(tensors, list(_start(tensors, start, name, kinds))))
    return [results[index] for index in range(len(tensors))]


def send_in_turn(
    tensors: Sequence[Tensor], start: Start, name: str
) -> Iterator[tuple[int, Tensor]]:
    """`send`, as pairs of index and result, with only one bucket in memory at a time."""
    return _finish(tensors, _start(tensors, start, name, None))


def _start(
    tensors: Sequence[Tensor], start: Start, name: str, kinds: Sequence[Hashable] | None
) -> Iterator[tuple[list[int], Pending]]:
    kinds = kinds or [None] * len(tensors)
    buckets = into_buckets(
        range(len(tensors)),
        size=lambda index: tensors[index].numel() * tensors[index].element_size(),
        kind=lambda index: (tensors[index].dtype, kinds[index]),
    )
    for number, indices in enumerate(buckets):
        flat = join([tensors[index] for index in indices])
        yield indices, start(flat, kinds[indices[0]], f"{name}, bucket {number}")


def _finish(
    tensors: Sequence[Tensor], started: Iterable[tuple[list[int], Pending]]
) -> Iterator[tuple[int, Tensor]]:
    for indices, pending in started:
        parts = pending.wait().split([tensors[index].numel() for index in indices], dim=-1)
        for index, part in zip(indices, parts, strict=True):
            yield index, part.view((*part.shape[:-1], *tensors[index].shape))
