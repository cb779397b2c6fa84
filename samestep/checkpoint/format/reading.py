"""Reads a checkpoint, for as many ranks as wrote it or for any other number."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from samestep._errors import CheckpointError, abbreviate, damaged
from samestep.checkpoint.format import manifest, tensor_files
from samestep.checkpoint.format.folder import is_our_file
from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.checkpoint.format.tensor_files import TensorFile
from samestep.checkpoint.format.values import decode
from samestep.state.pieces import LazyTensor, whole

T = TypeVar("T")


def is_checkpoint(path: Path) -> bool:
    """Whether `path` looks like one of our checkpoints, intact or not."""
    if not path.is_dir():
        return False
    names = os.listdir(path)
    return manifest.NAME in names or any(map(is_our_file, names))


class Checkpoint:
    """A folder with an intact manifest. If a save replaces it meanwhile, the new one is read."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise CheckpointError(f"There is no checkpoint at {path}: the path does not exist.")
        if not is_checkpoint(path):
            raise CheckpointError(
                f"{path} is not a samestep checkpoint, which is a folder with a {manifest.NAME}. "
                "`samestep convert` makes one from a torch or Cerebras checkpoint."
            )
        self.path = path
        self._start(manifest.read(path))

    def read(
        self, names: Iterable[str], rank: int = 0, ranks: int = 1, lazily: bool = False
    ) -> dict[str, SavedObject]:
        """These parts for one of `ranks` ranks, verified. Tensors are mostly views of the files.

        Sharded tensors are put together, or `lazily` left as an unverified `LazyTensor`.
        """
        wanted = list(names)
        return self.retry_if_replaced(lambda: self._read(wanted, rank, ranks, lazily))

    def verify(self) -> None:
        """Raise unless every byte of every file is as it was written."""
        self.retry_if_replaced(self._verify)

    def verify_reserved(self) -> None:
        """Verify the reserved pieces of each `LazyTensor`, or all if it has none reserved."""
        for tensor in self._sharded.values():
            if isinstance(tensor, LazyTensor) and not tensor.is_reserved:
                tensor.reserve()
        self.verify_opened()

    def verify_opened(self) -> None:
        """Verify the tensors that have been handed out since the last call."""
        if self._unverified and not self._verified:
            tensor_files.verify(self._unverified)
        self._intact.update(self._unverified)
        self._unverified.clear()

    def piece(self, rank: int, key: str) -> Tensor:
        """What `rank` stored of a sharded tensor, not yet verified."""
        tiling = self.manifest.sharded[key]
        if key in self._open(rank):
            piece = self._tensor(rank, key)
            if (piece.dtype, piece.shape) == (tiling.dtype, tiling.regions[rank].shape):
                return piece
        how = f"is malformed: rank {rank} stored no such piece of {key[:200]} as it lists"
        raise damaged(self.path / manifest.NAME, how)

    def retry_if_replaced(self, work: Callable[[], T]) -> T:
        """Do `work`, and again if it failed because a save replaced the checkpoint."""
        # A save removes the old files, which stay readable only once they are mapped.
        while True:
            try:
                return work()
            except (CheckpointError, OSError, RuntimeError):
                if (latest := manifest.read(self.path)).files == self.manifest.files:
                    raise
                self._start(latest)

    def _start(self, contents: manifest.Manifest) -> None:
        self.manifest = contents
        self._files: dict[int | None, dict[str, TensorFile]] = {}
        self._unverified: dict[tuple[TensorFile, str], None] = {}
        self._intact: set[tuple[TensorFile, str]] = set()
        self._sharded: dict[str, Tensor] = {}
        self._verified = False

    def _read(
        self, names: list[str], rank: int, ranks: int, lazily: bool
    ) -> dict[str, SavedObject]:
        if missing := [name for name in names if name not in self.manifest.parts]:
            raise CheckpointError(
                f"{self.path} holds no {abbreviate(missing)}, only "
                f"{abbreviate(self.manifest.parts)}. Leave out what it lacks, or pass strict=False."
            )
        if not self._verified:
            self._check_presence()
        parts = {name: self._part(name, rank, ranks, lazily) for name in names}
        self.verify_opened()
        return parts

    def _verify(self) -> None:
        self._check_presence()
        owners = dict.fromkeys(entry.rank for entry in self.manifest.files)
        tensor_files.verify((f, key) for rank in owners for key, f in self._open(rank).items())
        self._verified = True

    def _check_presence(self) -> None:
        for entry in self.manifest.files:
            tensor_files.check_presence(self.path, entry)

    def _part(self, name: str, rank: int, ranks: int, lazily: bool) -> SavedObject:
        entry, same_ranks = self.manifest.parts[name], ranks == self.manifest.ranks
        source = rank if same_ranks else 0
        shared = len(entry.states) == 1
        try:
            state = decode(
                entry.states[0 if shared else source],
                tensor=partial(self._tensor, None if shared else source),
                residual=partial(self._tensor, rank) if same_ranks else self._mean,
                sharded=partial(self._sharded_tensor, lazily),
            )
            part = SavedObject(entry.kind, entry.class_name, state, per_rank=not shared)
            part.check()
        except CheckpointError:
            raise
        except (ValueError, TypeError) as error:
            raise damaged(self.path / manifest.NAME, f"is malformed: in {name}, {error}") from None
        return part

    def _tensor(self, rank: int | None, key: str) -> Tensor:
        file = self._open(rank).get(key)
        if file is None:
            raise ValueError(f"no file holds {key[:200]}")
        if (file, key) not in self._intact:
            self._unverified[file, key] = None
        return file.tensor(key)

    def _sharded_tensor(self, lazily: bool, key: str) -> Tensor:
        if key not in self.manifest.sharded:
            raise ValueError(f"{key[:200]} has no tiling")
        if key not in self._sharded:  # tied weights are one object
            stored = LazyTensor(key, self.manifest.sharded[key], self)
            self._sharded[key] = stored if lazily else whole(stored)
        return self._sharded[key]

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

    def _open(self, rank: int | None) -> dict[str, TensorFile]:
        """The file that holds each of a rank's keys, or of the shared ones."""
        if rank not in self._files:
            entries = (entry for entry in self.manifest.files if entry.rank == rank)
            files = [TensorFile(self.path, entry) for entry in entries]
            self._files[rank] = {key: file for file in files for key in file.checksums}
        return self._files[rank]
