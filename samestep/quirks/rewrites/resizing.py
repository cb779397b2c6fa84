"""Rewrites of operators that pad, resize or resample images."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.rewrites.building import along, widened

Sizes = Sequence[int]


def pad(reflect: bool, x: Tensor, padding: Sizes) -> Tensor:
    """By reflection, or else by replication. Negative padding crops."""
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        last = x.shape[-back] - 1
        if reflect and max(before, after) > last:
            raise RuntimeError(
                f"Padding by reflection must be less than the size, {last + 1}, not {padding}."
            )
        indices = torch.arange(-before, last + 1 + after, device=x.device)
        indices = last - (last - indices.abs()).abs() if reflect else indices.clamp(0, last)
        x = x.index_select(x.ndim - back, indices)
    return x


def cropping_pad(reflect: bool, x: Tensor, padding: Sizes) -> Any:
    return pad(reflect, x, padding) if min(padding) < 0 else NotImplemented


def constant_pad(x: Tensor, padding: Sizes, value: Any = 0) -> Any:
    """Of integers or bools."""
    if x.is_floating_point():
        return NotImplemented
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        dim, cut = x.ndim - back, max(-before, 0)
        kept = x.narrow(dim, cut, x.shape[dim] - cut - max(-after, 0))
        shapes = ((*x.shape[:dim], max(width, 0), *x.shape[dim + 1 :]) for width in (before, after))
        left, right = ([x.new_full(shape, value)] if shape[dim] else [] for shape in shapes)
        x = torch.cat([*left, kept, *right], dim)
    return x


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    blocks = x.unflatten(-3, (-1, factor, factor))
    return blocks.movedim((-4, -3), (-3, -1)).flatten(-2).flatten(-3, -2).clone()


def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()


def _ratios(x: Tensor, size: Sizes, scales: Sequence[float | None]) -> list[float]:
    """Input pixels to one of the output, in each dimension."""
    sides = itertools.zip_longest(x.shape[2:], size, scales)
    return [1 / scale if scale else old / new for old, new, scale in sides]


def nearest(centre: float, x: Tensor, size: Sizes, *scales: float | None) -> Tensor:
    """`centre` is 0.5 in the exact mode."""
    for dim, (new, ratio) in enumerate(zip(size, _ratios(x, size, scales), strict=True), 2):
        if x.ndim == 4 and not centre and new in (x.shape[dim], 2 * x.shape[dim]):
            ratio = x.shape[dim] / new  # torch's shortcut for images, whatever the scale
        coords = (torch.arange(new, device=x.device).float() + centre) * ratio
        x = x.index_select(dim, coords.long().clamp(max=x.shape[dim] - 1))
    return x


def linear(x: Tensor, size: Sizes, align_corners: bool, *scales: float | None) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    output = widened(x)
    for dim, (new, ratio) in enumerate(zip(size, _ratios(x, size, scales), strict=True), 2):
        last, coords = x.shape[dim] - 1, torch.arange(new, device=x.device).to(output.dtype)
        if align_corners or new == last + 1:
            coords = coords * (last / max(new - 1, 1))
        else:
            coords = ((coords + 0.5) * ratio - 0.5).clamp(min=0)
        below = coords.long().clamp(max=last)
        low, high = (output.index_select(dim, n) for n in (below, (below + 1).clamp(max=last)))
        share = along(coords - below, dim, x.ndim)
        output = low * (1 - share) + high * share
    return output.to(x.dtype)


def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """`mode` is 0 for linear, 1 for nearest, 2 for cubic. `padding`: zeros, border, reflection."""
    framed = torch.constant_pad_nd(widened(x), (0, 1) * (x.ndim - 2))  # what lies outside reads a 0
    pixels, points = framed.flatten(2), widened(grid).flatten(1, -2)
    # For each dimension, the coordinates that a point reads and their weights.
    taps: list[list[tuple[Any, Any]]] = []
    for size, point in zip(x.shape[2:], reversed(points.unbind(-1)), strict=True):
        centre = (point + 1) * ((size - align_corners) / 2) - (0 if align_corners else 0.5)
        centre = centre if mode == 2 else _padded(centre, size, padding, align_corners)
        below = centre.detach().round() if mode == 1 else centre.detach().floor()
        taps.append([])
        for offset, weight in _weights(mode, centre - below).items():
            coord = below + offset
            coord = _padded(coord, size, padding, align_corners) if mode == 2 else coord
            inside = (coord >= 0) & (coord < size)
            taps[-1].append((coord.masked_fill(~inside, size).long(), weight))
    output: Any = 0
    for corner in itertools.product(*taps):
        flat = sum(
            index * math.prod(framed.shape[dim:]) for dim, (index, _) in enumerate(corner, 3)
        )
        values = pixels.gather(2, flat.unsqueeze(1).expand(-1, x.shape[1], -1))
        output = output + values * math.prod(weight for _, weight in corner).unsqueeze(1)
    return output.reshape(*x.shape[:2], *grid.shape[1:-1]).to(x.dtype)


def _padded(coord: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    margin = 0 if align_corners else 0.5
    if padding == 2 and (span := size - 1 + 2 * margin):
        turned = (coord + margin).abs()
        turned = turned - 2 * span * (turned.detach() / (2 * span)).floor()
        coord = span - (span - turned).abs() - margin
    if padding:
        coord = coord.masked_fill(coord <= 0, 0).masked_fill(coord >= size - 1, size - 1)
    return coord


def _weights(mode: int, past: Tensor) -> dict[int, Tensor]:
    """Of the pixels about a point that lies `past` pixel 0."""
    if mode < 2:
        return {0: past * 0 + 1} if mode else {0: 1 - past, 1: past}
    near = {n: (1.25 * d - 2.25) * d * d + 1 for n, d in ((0, past), (1, 1 - past))}
    return near | {
        n: ((3.75 - 0.75 * d) * d - 6) * d + 3 for n, d in ((-1, 1 + past), (2, 2 - past))
    }
