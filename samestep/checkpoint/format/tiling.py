"""Has the ranks agree on who writes which piece of each sharded tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from samestep._errors import CheckpointError, abbreviate
from samestep.checkpoint.format.participants import Participants
from samestep.checkpoint.format.tensor_files import crc32
from samestep.state.pieces import LocalShard
from samestep.state.regions import Region, Tiling


def agree(pieces: Mapping[str, LocalShard], team: Participants) -> dict[str, Tiling]:
    """Each key's tiling, in which the first of the ranks that hold the same region stores it."""
    # A model has many tensors but few ways of cutting them, so each way is sent and checked once.
    forms: dict[Any, int] = {}
    places = [
        forms.setdefault((str(it.dtype), tuple(it.shape), it.region.axes), len(forms))
        for it in pieces.values()
    ]
    views = team.gather([crc32(repr(list(pieces)).encode()), list(forms), places])
    if any(view[0] != views[0][0] for view in views):
        raise _unlike_names(team.gather(list(pieces)))
    tilings: dict[tuple[int, ...], Tiling] = {}
    found = {}
    for key, row in zip(pieces, zip(*(view[2] for view in views), strict=True), strict=True):
        if row not in tilings:
            theirs = [view[1][place] for view, place in zip(views, row, strict=True)]
            tilings[row] = _tiling(key, pieces[key], theirs)
        found[key] = tilings[row]
    return found


def unlike_copies(
    checksums: Mapping[str, str], pieces: Mapping[str, LocalShard], team: Participants
) -> list[str]:
    """Of the keys with `checksums`, those for which ranks hold one region with other values."""
    seen: dict[tuple[str, str], str] = {}
    mine = [[key, str(pieces[key].region.axes), it] for key, it in checksums.items()]
    everyones = (entry for theirs in team.gather(mine) for entry in theirs)
    return sorted({key for key, axes, it in everyones if seen.setdefault((key, axes), it) != it})


def _tiling(key: str, piece: LocalShard, forms: list[Any]) -> Tiling:
    holders: dict[Region, int] = {}
    for rank, (dtype, shape, axes) in enumerate(forms):
        if [dtype, shape] != list(forms[0][:2]):
            raise CheckpointError(
                f"{key} is {forms[0][0]}{list(forms[0][1])} on rank 0, but {dtype}{list(shape)} "
                f"on rank {rank}. Build it the same way on every rank."
            )
        holders.setdefault(Region.from_json(axes), rank)
    regions = {rank: region for region, rank in holders.items() if region.size}
    tiling = Tiling(piece.dtype, tuple(piece.shape), regions)
    if not tiling.is_exact():
        raise CheckpointError(
            f"{key} is sharded, and what the ranks in this save ({len(forms)}) hold of it does not "
            "make one whole. Pass the model too, or a `backend=` with all the ranks that share it."
        )
    return tiling


def _unlike_names(names: list[list[str]]) -> CheckpointError:
    rank = next(rank for rank, theirs in enumerate(names) if theirs != names[0])
    odd = abbreviate(sorted(set(names[0]) ^ set(names[rank]))) or "their order"
    return CheckpointError(
        f"Ranks 0 and {rank} have different sharded tensors: they differ in {odd}. All must save "
        "the same objects. For the stages of a pipeline, use torch.distributed.checkpoint."
    )
