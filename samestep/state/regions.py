"""Which elements of a tensor a rank holds, and how one way of cutting it maps onto another."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

Run = tuple[int, int]  # the indices from a start up to a stop
Box = tuple[Run, ...]  # one run along each dimension
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """Some runs of indices along each dimension. A single axis runs over the flattened tensor."""

    axes: tuple[tuple[Run, ...], ...]

    @classmethod
    def flat(cls, start: int, stop: int) -> Region:
        """A range of elements, in row-major order."""
        return cls((((start, stop),),))

    @classmethod
    def from_json(cls, axes: Sequence[Sequence[Sequence[int]]]) -> Region:
        """Read `axes` back from JSON, which has turned its tuples into lists."""
        return cls(tuple(tuple((start, stop) for start, stop in runs) for runs in axes))

    @property
    def shape(self) -> Shape:
        """The shape of a tensor that holds just these elements."""
        return tuple(sum(_lengths(runs)) for runs in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def boxes(self, whole: Shape) -> list[Box]:
        """The same elements, as boxes in a tensor of shape `whole`."""
        if len(self.axes) == 1:
            return [box for run in self.axes[0] for box in _boxes_between(*run, whole)]
        return list(itertools.product(*self.axes))

    def views(self, whole: Shape, held: Tensor) -> list[tuple[Box, Tensor]]:
        """Each of `boxes`, and its view in `held`, which has this region's `shape`."""
        boxes, views = self.boxes(whole), [held]
        if len(self.axes) == 1:
            shapes = list(map(_lengths, boxes))
            parts = held.split(list(map(math.prod, shapes)))
            views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        else:
            for dim, runs in enumerate(self.axes):
                views = [part for view in views for part in view.split(_lengths(runs), dim)]
        return list(zip(boxes, views, strict=True))


@dataclass(eq=False)
class Tiling:
    """How tensors of one dtype and shape were cut. `regions` is by the rank that stored each."""

    dtype: torch.dtype
    shape: Shape
    regions: dict[int, Region]
    _touching: dict[Region, list[int]] = field(default_factory=dict, repr=False)

    def ranks_for(self, region: Region) -> list[int]:
        if region not in self._touching:
            wanted = region.boxes(self.shape)
            self._touching[region] = [
                rank
                for rank, stored in self.regions.items()
                if any(_overlap(a, b) is not None for a in stored.boxes(self.shape) for b in wanted)
            ]
        return self._touching[region]

    def is_exact(self) -> bool:
        """Whether each element lies in exactly one region."""
        regions = self.regions.values()
        flat = all(len(region.axes) == 1 for region in regions)
        whole = tuple((0, size) for size in ((math.prod(self.shape),) if flat else self.shape))
        boxes = [box for region in regions for box in itertools.product(*region.axes)]
        if any(len(box) != len(whole) or _overlap(box, whole) != box for box in boxes):
            return False
        # Count a box's corners with alternating signs. Where boxes meet exactly, theirs cancel.
        cut = [dim for dim, run in enumerate(whole) if any(box[dim] != run for box in boxes)]
        corners: Counter[tuple[int, ...]] = Counter()
        for weight, box in [(-1, whole), *((1, box) for box in boxes)]:
            for ends in itertools.product((0, 1), repeat=len(cut)):
                corner = tuple(box[dim][end] for dim, end in zip(cut, ends, strict=True))
                corners[corner] += weight * (-1) ** sum(ends)
        return 0 in self.shape or not any(corners.values())


def copy_overlap(
    whole: Shape, into: Region, target: Tensor, out_of: Region, source: Tensor
) -> None:
    """Copy the elements that two regions share, between tensors that hold those regions."""
    pairs = itertools.product(into.views(whole, target), out_of.views(whole, source))
    for (box, view), (other_box, other_view) in pairs:
        if (shared := _overlap(box, other_box)) is not None:
            view[_slices(shared, box)].copy_(other_view[_slices(shared, other_box)])


def _lengths(runs: Sequence[Run]) -> list[int]:
    return [stop - start for start, stop in runs]


def _overlap(first: Box, second: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return box if all(start < stop for start, stop in box) else None


def _slices(inner: Box, outer: Box) -> tuple[slice, ...]:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in pairs)


def _boxes_between(start: int, stop: int, shape: Shape) -> Iterator[Box]:
    """A flat range is the end of one row, some whole rows, and the beginning of another."""
    if not shape:
        yield from [()] * (stop - start)
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if column == 0 and (rows := (stop - start) // width):
            yield ((row, row + rows), *((0, size) for size in shape[1:]))
            start += rows * width
        else:
            end = min(width, stop - row * width)
            yield from (((row, row + 1), *box) for box in _boxes_between(column, end, shape[1:]))
            start = row * width + end
