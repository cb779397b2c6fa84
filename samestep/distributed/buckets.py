"""Joins many tensors into a few flat ones, since every collective has a fixed cost."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

BUCKET_BYTES = 25 << 20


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
    """The entries of `tensors` in one vector, each in row-major order."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Undo `join`."""
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
