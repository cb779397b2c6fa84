"""Reads a checkpoint, for as many ranks as wrote it or for any other number."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from samestep.state import manifest, shards
from samestep.state.errors import CheckpointError, damaged, some
from samestep.state.folder import is_our_file
from samestep.state.parts import Part
from samestep.state.shards import Shard
from samestep.state.values import decode

T = TypeVar("T")


def is_checkpoint(path: Path) -> bool:
    """Whether `path` looks like one of our checkpoints, intact or not."""
    if not path.is_dir():
        return False
    names = os.listdir(path)
    return manifest.NAME in names or any(map(is_our_file, names))


class Checkpoint:
    """A folder with an intact manifest. If a save replaces it meanwhile, the new one is read.

    Attributes:
        manifest: what it should hold.
    """

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise CheckpointError(f"There is no checkpoint at {path}: the path does not exist.")
        if not is_checkpoint(path):
            raise CheckpointError(
                f"{path} is no samestep checkpoint, which is a folder with a {manifest.NAME}. "
                "`samestep convert` makes one from a torch or Cerebras checkpoint."
            )
        self.path = path
        self._start(manifest.read(path))

    def read(self, names: Iterable[str], rank: int = 0, ranks: int = 1) -> dict[str, Part]:
        """These parts for one of `ranks` ranks, verified. Tensors are mostly views of the files."""
        wanted = list(names)
        return self._of_the_latest(lambda: self._read(wanted, rank, ranks))

    def verify(self) -> None:
        """Raise unless every byte of every file is as it was written."""
        self._of_the_latest(self._verify)

    def _start(self, contents: manifest.Manifest) -> None:
        self.manifest = contents
        self._shards: dict[int | None, dict[str, Shard]] = {}
        self._unverified: dict[tuple[Shard, str], None] = {}
        self._verified = False

    def _of_the_latest(self, work: Callable[[], T]) -> T:
        # A save removes the old files, which stay readable only once they are mapped.
        while True:
            try:
                return work()
            except (CheckpointError, OSError, RuntimeError):
                if (latest := manifest.read(self.path)).files == self.manifest.files:
                    raise
                self._start(latest)

    def _read(self, names: list[str], rank: int, ranks: int) -> dict[str, Part]:
        if missing := [name for name in names if name not in self.manifest.parts]:
            raise CheckpointError(
                f"{self.path} holds no {some(missing)}, only {some(self.manifest.parts)}."
            )
        if not self._verified:
            self._check_presence()
        parts = {name: self._part(name, rank, ranks) for name in names}
        shards.verify(() if self._verified else self._unverified)
        self._unverified.clear()
        return parts

    def _verify(self) -> None:
        self._check_presence()
        owners = dict.fromkeys(entry.rank for entry in self.manifest.files)
        shards.verify((shard, key) for rank in owners for key, shard in self._open(rank).items())
        self._verified = True

    def _check_presence(self) -> None:
        for entry in self.manifest.files:
            shards.check_presence(self.path, entry)

    def _part(self, name: str, rank: int, ranks: int) -> Part:
        entry, same_ranks = self.manifest.parts[name], ranks == self.manifest.ranks
        source = rank if same_ranks else 0
        shared = len(entry.states) == 1
        try:
            state = decode(
                entry.states[0 if shared else source],
                tensor=partial(self._tensor, None if shared else source),
                residual=partial(self._tensor, rank) if same_ranks else self._mean,
            )
            part = Part(entry.kind, entry.class_name, state)
            part.check()
        except CheckpointError:
            raise
        except (ValueError, TypeError) as error:
            raise damaged(self.path / manifest.NAME, f"is malformed: in {name}, {error}") from None
        return part

    def _tensor(self, rank: int | None, key: str) -> Tensor:
        shard = self._open(rank).get(key)
        if shard is None:
            raise ValueError(f"no file holds {key[:200]}")
        self._unverified[shard, key] = None
        return shard.tensor(key)

    def _mean(self, key: str) -> Tensor:
        first, *others = (self._tensor(rank, key) for rank in range(self.manifest.ranks))
        if any((other.shape, other.dtype) != (first.shape, first.dtype) for other in others):
            raise ValueError(f"{key} has different shapes on different ranks")
        if not others or not first.is_floating_point():  # a count or a flag has no mean
            return first
        total = first.to(torch.float64, copy=True)
        for other in others:
            total += other.double()
        return total.div_(self.manifest.ranks).to(first.dtype)

    def _open(self, rank: int | None) -> dict[str, Shard]:
        """The file that holds each of a rank's keys, or of the shared ones."""
        if rank not in self._shards:
            files = [Shard(self.path, entry) for entry in self.manifest.files if entry.rank == rank]
            self._shards[rank] = {key: shard for shard in files for key in shard.checksums}
        return self._shards[rank]
