"""Which elements of a DTensor are on this rank. Finding out takes no collective."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.state.regions import Region, Run

#: A mesh dimension that shards: its size, this rank's index, and a strided shard's split factor.
Cut = tuple[int, int, int]


def local_of(dtensor: Any) -> Tensor:
    with torch.no_grad():
        local: Tensor = dtensor.to_local()
    return local


def region_of(dtensor: Any) -> Region:
    """This rank's region of `dtensor`. Raises a `ValueError` if its placements do not give one."""
    mesh, shape = dtensor.device_mesh, tuple(dtensor.shape) or (1,)
    cuts: list[list[Cut]] = [[] for _ in shape]
    if (coordinates := mesh.get_coordinate()) is None:
        return Region.flat(0, 0)
    for placement, count, index in zip(dtensor.placements, mesh.shape, coordinates, strict=True):
        if hasattr(placement, "dim"):
            cuts[placement.dim].append((count, index, getattr(placement, "split_factor", 1)))
        elif not placement.is_replicate():
            raise ValueError(
                f"it is placed as {placement!r}, so that no rank holds its values. "
                "Call its `redistribute` first, to Shard or Replicate"
            )
    region = Region(tuple(map(_runs, shape, map(tuple, cuts))))
    local = local_of(dtensor)
    if (tuple(local.shape) or (1,)) != region.shape and (local.numel() or region.size):
        raise ValueError(
            f"this rank holds a tensor of shape {tuple(local.shape)}, where its placements give "
            f"{region.shape}. Shard it as `distribute_tensor` does"
        )
    return region


def spans_the_job(dtensor: Any) -> bool:
    """Whether its mesh has every rank. If not, the others' tensors of its name may be unrelated."""
    return bool(dtensor.device_mesh.size() == torch.distributed.get_world_size())


def is_whole(dtensor: Any) -> bool:
    """Whether every rank of the job has all of it."""
    pairs = zip(dtensor.placements, dtensor.device_mesh.shape, strict=True)
    replicated = (placement.is_replicate() or count == 1 for placement, count in pairs)
    return spans_the_job(dtensor) and all(replicated)


@functools.lru_cache(maxsize=1024)
def _runs(size: int, cuts: tuple[Cut, ...]) -> tuple[Run, ...]:
    indices = _kept(np.arange(size), cuts)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))


def _kept(indices: np.ndarray, cuts: tuple[Cut, ...]) -> np.ndarray:
    if not cuts:
        return indices
    (count, index, factor), later = cuts[0], cuts[1:]
    if factor > 1 and factor == math.prod(cut[0] for cut in later):
        return _chunk(_kept(indices, later), count, index)  # FSDP cuts what TP has already cut
    stripes = [_chunk(_chunk(indices, factor, stripe), count, index) for stripe in range(factor)]
    return _kept(np.concatenate(stripes), later)


def _chunk(indices: np.ndarray, count: int, index: int) -> np.ndarray:
    length = -(-len(indices) // count)  # as in `torch.chunk`, the last may be short or empty
    return indices[index * length : (index + 1) * length]
