"""Writes a checkpoint. Rank 0 writes what all share, and each rank its own state and shards."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep._errors import CheckpointError, CollectiveError, abbreviate
from samestep._version import __version__
from samestep.checkpoint.format import tensor_files
from samestep.checkpoint.format.folder import Draft, is_under_way
from samestep.checkpoint.format.manifest import Manifest, PartEntry
from samestep.checkpoint.format.participants import Participants
from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.checkpoint.format.tensor_files import Fetch, FileEntry, bytes_of, crc32
from samestep.checkpoint.format.values import StateEncoder
from samestep.state.pieces import LocalShard, is_sharded
from samestep.state.regions import Region, Tiling

_ATTEMPTS = 3


def write(
    path: Path,
    parts: Mapping[str, SavedObject],
    origin: Mapping[str, Any],
    fetch: Fetch = Tensor.cpu,
    ranks: Participants | None = None,
    require_unchanged: Callable[[], None] = lambda: None,
) -> None:
    """Replace the checkpoint at `path`, or raise on every rank and leave it as it was.

    Each rank calls `require_unchanged` once its tensors are written.
    """
    ranks, doing = ranks or Participants(), f"Saving {path}"
    encoded = ranks.attempt(doing, lambda: _encode(parts))
    if ranks.size > 1:
        weights = ranks.attempt(doing, lambda: _checksum_of_weights(parts, fetch))
        if len(set(ranks.gather(weights))) > 1:  # replicas that differ, and so do their optimizers
            parts = {name: dataclasses.replace(part, per_rank=True) for name, part in parts.items()}
    entries, shared, own = _assign_parts(path, parts, encoded, fetch, ranks)
    encoders = [encoder for _, encoder in encoded.values()]
    sharded, shards = _assign_shards(doing, encoders, fetch, ranks)
    # A file is laid out before its tensors are fetched, and a shard takes only its region's room.
    placeholders = {
        key: torch.empty(shard.region.shape, dtype=shard.dtype, device="meta")
        for key, shard in shards.items()
    }
    shard_of = {id(placeholders[key]): shard for key, shard in shards.items()}
    own |= placeholders

    def fetch_own(tensor: Tensor) -> Tensor:
        return shard_of[id(tensor)].elements(fetch) if id(tensor) in shard_of else fetch(tensor)

    def attempt(draft: Draft) -> None:
        ranks.attempt(doing, lambda: draft.open() if ranks.rank == 0 else None)
        folder, token = ranks.gather([str(draft.folder), draft.token])[0]

        def write_files() -> list[FileEntry]:
            if own and not is_under_way(Path(folder), token):
                raise _unshared(folder)
            files = _write_all(Path(folder), token, ranks.rank, own, fetch_own)
            files[:0] = _write_all(Path(folder), token, None, {} if ranks.rank else shared, fetch)
            require_unchanged()
            return files

        mine = [dataclasses.astuple(entry) for entry in ranks.attempt(doing, write_files)]
        files = [FileEntry(*entry) for theirs in ranks.gather(mine) for entry in theirs]

        def commit() -> None:
            if not all((draft.folder / entry.name).exists() for entry in files):
                raise _unshared(folder)
            draft.commit(Manifest(ranks.size, _provenance(origin), files, entries, sharded))
            draft.close()  # so that an interruption can cut short only one of the two calls

        ranks.attempt(doing, lambda: commit() if ranks.rank == 0 else None)

    for _ in range(_ATTEMPTS):
        draft = Draft(path)
        try:
            return attempt(draft)
        except CollectiveError:
            raise
        except Exception:  # on every rank
            if not ranks.gather(draft.was_overtaken())[0]:
                raise
        finally:
            draft.close()
    raise CheckpointError(
        f"Other saves to {path} kept overtaking this one, which gave up. Give each its own path."
    )


def _provenance(origin: Mapping[str, Any]) -> dict[str, Any]:
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    versions = {"samestep": __version__, "torch": str(torch.__version__)}
    return {"time": now, **origin, "versions": versions | origin.get("versions", {})}


def _encode(parts: Mapping[str, SavedObject]) -> dict[str, tuple[Any, StateEncoder]]:
    encoders = {name: StateEncoder() for name in parts}
    if slashed := [name for name in parts if "/" in name or "'" in name]:
        raise CheckpointError(f"{abbreviate(slashed)} cannot name a part. Use a Python identifier.")
    for name, part in parts.items():
        try:
            part.check()
        except ValueError as error:
            raise CheckpointError(f"The {name} could not be loaded again: {error}.") from None
    return {name: (e.encode(parts[name].state, name), e) for name, e in encoders.items()}


def _assign_parts(
    path: Path,
    parts: Mapping[str, SavedObject],
    encoded: Mapping[str, tuple[Any, StateEncoder]],
    fetch: Fetch,
    ranks: Participants,
) -> tuple[dict[str, PartEntry], dict[str, Tensor], dict[str, Tensor]]:
    """The manifest's parts, the tensors that all ranks share, and this rank's own."""
    compared = [name for name, part in parts.items() if ranks.size > 1 and not part.is_replica]
    digests = dict.fromkeys(parts) | ranks.attempt(
        f"Saving {path}", lambda: {name: _digest(*encoded[name], fetch) for name in compared}
    )
    views = ranks.gather([str(path), digests])
    for rank, (their_path, theirs) in enumerate(views):
        if [their_path, list(theirs)] != [views[0][0], list(views[0][1])]:
            raise CheckpointError(
                f"Rank 0 saves {abbreviate(views[0][1])} to {views[0][0]}, but rank {rank} "
                f"{abbreviate(theirs)} to {their_path}. All ranks must pass the same arguments."
            )
    entries = {}
    shared: dict[str, Tensor] = {}
    own: dict[str, Tensor] = {}
    for name, (state, encoder) in encoded.items():
        alike = all(theirs[name] == digests[name] for _, theirs in views)
        states = [state] if alike else ranks.gather(state)
        entries[name] = PartEntry(parts[name].kind, parts[name].class_name, states)
        (shared if alike else own).update(encoder.tensors)
        own.update(encoder.residuals)
    return entries, shared, own


def _assign_shards(
    doing: str, encoders: list[StateEncoder], fetch: Fetch, ranks: Participants
) -> tuple[dict[str, Tiling], dict[str, LocalShard]]:
    """The sharded tensors' tilings, and the shards that this rank writes."""
    shards = {key: shard for encoder in encoders for key, shard in encoder.shards.items()}
    tilings = _agree_on_tilings(shards, ranks)
    if not tilings:
        return {}, {}

    def checksums() -> dict[str, str]:
        keys = (key for encoder in encoders for key in encoder.on_submeshes)
        held = (key for key in keys if shards[key].region.size)
        return {key: crc32(bytes_of(shards[key].elements(fetch))) for key in held}

    if differing := _differing_replicas(ranks.attempt(doing, checksums), shards, ranks):
        raise CheckpointError(
            f"Ranks on separate meshes have different values for {abbreviate(differing, 3)}, and a "
            "checkpoint would hold only the first's. Shard them over one mesh."
        )
    return tilings, {key: shards[key] for key in shards if ranks.rank in tilings[key].regions}


def _checksum_of_weights(parts: Mapping[str, SavedObject], fetch: Fetch) -> str:
    """Buffers are left out, since each forward pass overwrites them with rank 0's."""
    values = (v for part in parts.values() if part.kind == "module" for v in part.state.values())
    weights = (v for v in values if isinstance(v, torch.nn.Parameter) and not is_sharded(v))
    return crc32("".join(crc32(bytes_of(fetch(w))) for w in weights).encode())


def _digest(state: Any, encoder: StateEncoder, fetch: Fetch) -> str:
    digest = hashlib.sha256(json.dumps(state).encode())
    for tensor in encoder.tensors.values():
        digest.update(str((tensor.dtype, tuple(tensor.shape))).encode())
        digest.update(bytes_of(fetch(tensor)))
    return digest.hexdigest()


def _write_all(
    folder: Path, token: str, rank: int | None, tensors: Mapping[str, Tensor], fetch: Fetch
) -> list[FileEntry]:
    owner = "shared" if rank is None else f"rank{rank}"
    return [
        tensor_files.write(folder / f"{token}-{owner}-{index}.safetensors", rank, run, fetch)
        for index, run in enumerate(tensor_files.split(tensors))
    ]


def _unshared(folder: str) -> CheckpointError:
    return CheckpointError(
        f"Each rank has state of its own to save, but not all see the same {folder}. "
        "Save to a file system that they share."
    )


def _agree_on_tilings(shards: Mapping[str, LocalShard], ranks: Participants) -> dict[str, Tiling]:
    """Each key's tiling, in which the first of the ranks that hold the same region stores it."""
    # A model has many tensors but few ways of cutting them, so each way is sent and checked once.
    forms: dict[Any, int] = {}
    indices = [
        forms.setdefault((str(shard.dtype), tuple(shard.shape), shard.region.axes), len(forms))
        for shard in shards.values()
    ]
    views = ranks.gather([crc32(repr(list(shards)).encode()), list(forms), indices])
    if any(view[0] != views[0][0] for view in views):
        raise _different_names(ranks.gather(list(shards)))
    tilings: dict[tuple[int, ...], Tiling] = {}
    found = {}
    for key, row in zip(shards, zip(*(view[2] for view in views), strict=True), strict=True):
        if row not in tilings:
            theirs = [view[1][index] for view, index in zip(views, row, strict=True)]
            tilings[row] = _tiling(key, shards[key], theirs)
        found[key] = tilings[row]
    return found


def _differing_replicas(
    checksums: Mapping[str, str], shards: Mapping[str, LocalShard], ranks: Participants
) -> list[str]:
    """Of the keys with `checksums`, those for which ranks hold one region with other values."""
    seen: dict[tuple[str, str], str] = {}
    mine = [[key, str(shards[key].region.axes), crc] for key, crc in checksums.items()]
    entries = (entry for theirs in ranks.gather(mine) for entry in theirs)
    return sorted({key for key, axes, crc in entries if seen.setdefault((key, axes), crc) != crc})


def _tiling(key: str, shard: LocalShard, forms: list[Any]) -> Tiling:
    holders: dict[Region, int] = {}
    for rank, (dtype, shape, axes) in enumerate(forms):
        if [dtype, shape] != list(forms[0][:2]):
            raise CheckpointError(
                f"{key} is {forms[0][0]}{list(forms[0][1])} on rank 0, but {dtype}{list(shape)} "
                f"on rank {rank}. Build it the same way on every rank."
            )
        holders.setdefault(Region.from_json(axes), rank)
    regions = {rank: region for region, rank in holders.items() if region.size}
    tiling = Tiling(shard.dtype, tuple(shard.shape), regions)
    if not tiling.is_exact():
        raise CheckpointError(
            f"{key} is sharded, and what the ranks in this save ({len(forms)}) hold of it does not "
            "make one whole. Pass the model too, or a `backend=` with all the ranks that share it."
        )
    return tiling


def _different_names(names: list[list[str]]) -> CheckpointError:
    rank = next(rank for rank, theirs in enumerate(names) if theirs != names[0])
    odd = abbreviate(sorted(set(names[0]) ^ set(names[rank]))) or "their order"
    return CheckpointError(
        f"Ranks 0 and {rank} have different sharded tensors: they differ in {odd}. All must save "
        "the same objects. For the stages of a pipeline, use torch.distributed.checkpoint."
    )
