"""Writes a checkpoint. Rank 0 writes what all share, and each rank what is its own."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep._version import __version__
from samestep.state import shards
from samestep.state.errors import CheckpointError, some
from samestep.state.folder import Draft
from samestep.state.manifest import Manifest, PartEntry
from samestep.state.participants import Participants
from samestep.state.parts import Part
from samestep.state.shards import Fetch, ShardEntry
from samestep.state.values import Encoder


def write(
    path: Path,
    parts: Mapping[str, Part],
    origin: Mapping[str, Any],
    fetch: Fetch = Tensor.cpu,
    team: Participants | None = None,
) -> None:
    """Replace the checkpoint at `path`, or raise on every rank and leave it as it was."""
    team, doing = team or Participants(), f"Saving {path}"
    encoded = team.attempt(doing, lambda: _encode(parts))
    entries, shared, own = _divide(path, parts, encoded, fetch, team)

    with contextlib.ExitStack() as cleanup:

        def begin() -> Draft | None:
            if team.rank != 0:
                return None
            return cleanup.enter_context(contextlib.closing(Draft(path)))

        draft = team.attempt(doing, begin)
        folder, token = team.gather(draft and (str(draft.folder), draft.token))[0]

        def write_files() -> list[ShardEntry]:
            if own and not Path(folder).is_dir():
                raise _unshared(folder)
            files = _write_all(Path(folder), token, team.rank, own, fetch)
            return _write_all(Path(folder), token, None, shared, fetch) + files if draft else files

        mine = [dataclasses.astuple(entry) for entry in team.attempt(doing, write_files)]
        files = [ShardEntry(*entry) for theirs in team.gather(mine) for entry in theirs]

        def commit() -> None:
            if draft is None:
                return
            if not all((draft.folder / entry.name).exists() for entry in files):
                raise _unshared(folder)
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            versions = {"samestep": __version__, "torch": str(torch.__version__)}
            written = {"time": now, **origin, "versions": versions | origin.get("versions", {})}
            draft.commit(Manifest(team.size, written, files, entries))
            cleanup.close()

        team.attempt(doing, commit)


def _encode(parts: Mapping[str, Part]) -> dict[str, tuple[Any, Encoder]]:
    encoders = {name: Encoder() for name in parts}
    if slashed := [name for name in parts if "/" in name or "'" in name]:
        raise CheckpointError(f"{some(slashed)} cannot name a part. Use a Python identifier.")
    return {name: (e.encode(parts[name].state, name), e) for name, e in encoders.items()}


def _divide(
    path: Path,
    parts: Mapping[str, Part],
    encoded: Mapping[str, tuple[Any, Encoder]],
    fetch: Fetch,
    team: Participants,
) -> tuple[dict[str, PartEntry], dict[str, Tensor], dict[str, Tensor]]:
    """The manifest's parts, the tensors that all ranks share, and this rank's own."""
    # Modules and optimizers are replicas. Anything else, a sampler say, may or may not be.
    digests = {
        name: _digest(*encoded[name], fetch) if part.kind == "object" and team.size > 1 else None
        for name, part in parts.items()
    }
    views = team.gather([str(path), digests])
    for rank, (their_path, theirs) in enumerate(views):
        if [their_path, list(theirs)] != [views[0][0], list(views[0][1])]:
            raise CheckpointError(
                f"Rank 0 saves {some(views[0][1])} to {views[0][0]}, but rank {rank} "
                f"{some(theirs)} to {their_path}. All ranks must pass the same arguments."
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


def _digest(state: Any, encoder: Encoder, fetch: Fetch) -> str:
    digest = hashlib.sha256(json.dumps(state).encode())
    for tensor in encoder.tensors.values():
        digest.update(str((tensor.dtype, tuple(tensor.shape))).encode())
        digest.update(shards.bytes_of(fetch(tensor)))
    return digest.hexdigest()


def _write_all(
    folder: Path, token: str, rank: int | None, tensors: Mapping[str, Tensor], fetch: Fetch
) -> list[ShardEntry]:
    owner = "shared" if rank is None else f"rank{rank}"
    return [
        shards.write(folder / f"{token}-{owner}-{index}.safetensors", rank, run, fetch)
        for index, run in enumerate(shards.split(tensors))
    ]


def _unshared(folder: str) -> CheckpointError:
    return CheckpointError(
        f"Each rank has state of its own to save, but not all see the same {folder}. "
        "Save to a file system that they share."
    )
