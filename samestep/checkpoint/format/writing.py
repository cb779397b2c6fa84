"""Writes a checkpoint. Rank 0 writes what all share, and each rank its own state and pieces."""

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
from samestep.checkpoint.format import tensor_files, tiling
from samestep.checkpoint.format.folder import Draft, is_under_way
from samestep.checkpoint.format.manifest import Manifest, PartEntry
from samestep.checkpoint.format.participants import Participants
from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.checkpoint.format.tensor_files import Fetch, FileEntry
from samestep.checkpoint.format.values import StateEncoder
from samestep.state.pieces import LocalShard, is_sharded
from samestep.state.regions import Tiling

_ATTEMPTS = 3


def write(
    path: Path,
    parts: Mapping[str, SavedObject],
    origin: Mapping[str, Any],
    fetch: Fetch = Tensor.cpu,
    team: Participants | None = None,
    require_unchanged: Callable[[], None] = lambda: None,
) -> None:
    """Replace the checkpoint at `path`, or raise on every rank and leave it as it was.

    Each rank calls `require_unchanged` once its tensors are written.
    """
    team, doing = team or Participants(), f"Saving {path}"
    encoded = team.attempt(doing, lambda: _encode(parts))
    if team.size > 1:
        weights = team.attempt(doing, lambda: _checksum_of_weights(parts, fetch))
        if len(set(team.gather(weights))) > 1:  # replicas that differ, and so do their optimizers
            parts = {name: dataclasses.replace(part, per_rank=True) for name, part in parts.items()}
    entries, shared, own = _divide(path, parts, encoded, fetch, team)
    sharded, pieces = _divide_pieces(doing, [it for _, it in encoded.values()], fetch, team)
    # A file is laid out before its tensors are fetched, and a piece takes only its region's room.
    outlines = {
        key: torch.empty(it.region.shape, dtype=it.dtype, device="meta")
        for key, it in pieces.items()
    }
    outlined = {id(outlines[key]): piece for key, piece in pieces.items()}
    own |= outlines

    def fetch_own(tensor: Tensor) -> Tensor:
        return outlined[id(tensor)].entries(fetch) if id(tensor) in outlined else fetch(tensor)

    def attempt(draft: Draft) -> None:
        team.attempt(doing, lambda: draft.open() if team.rank == 0 else None)
        folder, token = team.gather([str(draft.folder), draft.token])[0]

        def write_files() -> list[FileEntry]:
            if own and not is_under_way(Path(folder), token):
                raise _unshared(folder)
            files = _write_all(Path(folder), token, team.rank, own, fetch_own)
            files[:0] = _write_all(Path(folder), token, None, {} if team.rank else shared, fetch)
            require_unchanged()
            return files

        mine = [dataclasses.astuple(entry) for entry in team.attempt(doing, write_files)]
        files = [FileEntry(*entry) for theirs in team.gather(mine) for entry in theirs]

        def commit() -> None:
            if not all((draft.folder / entry.name).exists() for entry in files):
                raise _unshared(folder)
            draft.commit(Manifest(team.size, _stamped(origin), files, entries, sharded))
            draft.close()  # so that an interruption can cut short only one of the two calls

        team.attempt(doing, lambda: commit() if team.rank == 0 else None)

    for _ in range(_ATTEMPTS):
        draft = Draft(path)
        try:
            return attempt(draft)
        except CollectiveError:
            raise
        except Exception:  # on every rank
            if not team.gather(draft.was_overtaken())[0]:
                raise
        finally:
            draft.close()
    raise CheckpointError(
        f"Other saves to {path} kept overtaking this one, which gave up. Give each its own path."
    )


def _stamped(origin: Mapping[str, Any]) -> dict[str, Any]:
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


def _divide(
    path: Path,
    parts: Mapping[str, SavedObject],
    encoded: Mapping[str, tuple[Any, StateEncoder]],
    fetch: Fetch,
    team: Participants,
) -> tuple[dict[str, PartEntry], dict[str, Tensor], dict[str, Tensor]]:
    """The manifest's parts, the tensors that all ranks share, and this rank's own."""
    compared = [name for name, part in parts.items() if team.size > 1 and not part.is_replica]
    digests = dict.fromkeys(parts) | team.attempt(
        f"Saving {path}", lambda: {name: _digest(*encoded[name], fetch) for name in compared}
    )
    views = team.gather([str(path), digests])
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
        states = [state] if alike else team.gather(state)
        entries[name] = PartEntry(parts[name].kind, parts[name].class_name, states)
        (shared if alike else own).update(encoder.tensors)
        own.update(encoder.residuals)
    return entries, shared, own


def _divide_pieces(
    doing: str, encoders: list[StateEncoder], fetch: Fetch, team: Participants
) -> tuple[dict[str, Tiling], dict[str, LocalShard]]:
    """The sharded tensors' tilings, and the pieces that this rank writes."""
    pieces = {key: piece for it in encoders for key, piece in it.pieces.items()}
    tilings = tiling.agree(pieces, team)
    if not tilings:
        return {}, {}

    def checksums() -> dict[str, str]:
        keys = (key for it in encoders for key in it.on_submeshes if pieces[key].region.size)
        return {
            key: tensor_files.crc32(tensor_files.bytes_of(pieces[key].entries(fetch)))
            for key in keys
        }

    if unlike := tiling.unlike_copies(team.attempt(doing, checksums), pieces, team):
        raise CheckpointError(
            f"Ranks on separate meshes have different values for {abbreviate(unlike, 3)}, and a "
            "checkpoint would hold only the first's. Shard them over one mesh."
        )
    return tilings, {key: pieces[key] for key in pieces if team.rank in tilings[key].regions}


def _checksum_of_weights(parts: Mapping[str, SavedObject], fetch: Fetch) -> str:
    """Buffers are left out: a replica's are rank 0's again at its next forward."""
    values = (v for part in parts.values() if part.kind == "module" for v in part.state.values())
    weights = (v for v in values if isinstance(v, torch.nn.Parameter) and not is_sharded(v))
    return tensor_files.crc32(
        "".join(tensor_files.crc32(tensor_files.bytes_of(fetch(w))) for w in weights).encode()
    )


def _digest(state: Any, encoder: StateEncoder, fetch: Fetch) -> str:
    digest = hashlib.sha256(json.dumps(state).encode())
    for tensor in encoder.tensors.values():
        digest.update(str((tensor.dtype, tuple(tensor.shape))).encode())
        digest.update(tensor_files.bytes_of(fetch(tensor)))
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
