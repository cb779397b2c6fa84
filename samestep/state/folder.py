"""Replaces a checkpoint in one step, on any POSIX file system.

New files get new names beside the old ones, and renaming the manifest switches over.
A first save is made in a hidden folder, so that its path never holds half a checkpoint.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Collection
from pathlib import Path

from samestep.state import manifest
from samestep.state.errors import CheckpointError, DamagedCheckpoint

_DRAFT_NAME = re.compile(r"[0-9a-f]{8}-manifest\.partial")


def is_our_file(name: str) -> bool:
    """Whether a save makes files of this name, and so may remove them."""
    return bool(manifest.SHARD_NAME.fullmatch(name) or _DRAFT_NAME.fullmatch(name))


def check_replaceable(path: Path) -> None:
    """Raise unless `path` is free, an empty folder, or one of our checkpoints."""
    if not path.exists():
        return
    refusal = f"{path} exists and is no samestep checkpoint, so it was left alone."
    if not path.is_dir():
        raise CheckpointError(f"{refusal} A checkpoint is a folder: choose another path.")
    names = set(os.listdir(path)) - {"lost+found"}
    if all(map(is_our_file, names)):
        return
    try:
        manifest.read_unverified(path / manifest.NAME)
    except DamagedCheckpoint:
        if not (manifest.NAME in names and any(map(is_our_file, names))):
            raise CheckpointError(f"{refusal} Choose a new or empty folder.") from None
    except CheckpointError as error:
        raise CheckpointError(f"{path} was left alone: {error}") from None


class Draft:
    """A save under way. Until `close`, other saves to the same path wait.

    Attributes:
        folder: where its files go.
        token: what their names start with.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        check_replaceable(path)
        self.token = os.urandom(4).hex()
        self.folder, self._descriptor = self._lock()
        self._remove_unlisted()  # what a killed save left may be what fills the disk

    def commit(self, contents: manifest.Manifest) -> None:
        """Make the new files the checkpoint."""
        partial = self.folder / f"{self.token}-manifest.partial"
        with partial.open("xb") as file:
            file.write(contents.to_bytes())
            file.flush()
            os.fsync(file.fileno())
        _sync(self.folder)
        os.replace(partial, self.folder / manifest.NAME)
        _sync(self.folder)
        if self.folder != self._path:
            os.rename(self.folder, self._path)
            self.folder = self._path
            _sync(self._path.parent)

    def close(self) -> None:
        """Remove the old files after a commit, and the new ones without."""
        try:
            with contextlib.suppress(OSError):  # the next save tries again
                self._remove_unlisted()
                if self.folder != self._path:
                    self.folder.rmdir()
        finally:
            os.close(self._descriptor)

    def _lock(self) -> tuple[Path, int]:
        import fcntl

        def current() -> Path:
            hidden = self._path.with_name(f".{self._path.name}.samestep-partial")
            return self._path if self._path.exists() else hidden

        while True:
            folder = current()
            folder.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
            try:
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            except FileNotFoundError:
                if folder.is_symlink():
                    raise
                continue
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # While we waited, another save may have renamed the folder or removed it.
            with contextlib.suppress(FileNotFoundError):
                if folder == current() and os.path.samestat(os.fstat(descriptor), folder.stat()):
                    return folder, descriptor
            os.close(descriptor)

    def _remove_unlisted(self) -> None:
        # The manifest on disk decides, so no interruption can make this remove a live file.
        listed: Collection[str] = ()
        if self.folder != self._path:
            (self.folder / manifest.NAME).unlink(missing_ok=True)
        elif (self.folder / manifest.NAME).exists():
            try:
                listed = {entry.name for entry in manifest.read(self.folder).files}
            except CheckpointError:
                return  # its files may yet be rescued, until a new checkpoint is in place
        for name in os.listdir(self.folder):
            if is_our_file(name) and name not in listed:
                (self.folder / name).unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not every file system syncs folders
            raise
    finally:
        os.close(descriptor)
