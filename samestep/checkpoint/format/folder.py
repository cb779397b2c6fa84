"""Replaces a checkpoint in one step, on any POSIX file system.

New files get new names beside the old ones, and renaming the manifest switches over.
A first save is made in a hidden folder, so that its path never holds half a checkpoint.

Saves take turns through a lock, but no checkpoint depends on it. A save creates its partial
manifest first, and any cleanup removes that file first. So a save cannot commit without its files.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import threading
import weakref
from pathlib import Path

from samestep._errors import CheckpointError, DamagedCheckpoint
from samestep.checkpoint.format import manifest
from samestep.checkpoint.format.tensor_files import write_at

_DRAFT_NAME = re.compile(r"[0-9a-f]{8}-manifest\.partial")


def local_path(path: str | os.PathLike[str]) -> Path:
    """`path`, unless it is a URL, in which `Path` may have left only one slash."""
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(
            f"A checkpoint's path comes first, and not the {type(path).__name__}."
        )
    if re.match(r"[A-Za-z][\w+.-]+(::[\w+.:-]+)?:/", text := os.fspath(path)):
        raise CheckpointError(
            f"{text} is a URL, and a checkpoint is a folder on a file system. Mount the storage, "
            "or use a local folder and copy that."
        )
    return Path(path)


def is_our_file(name: str) -> bool:
    """Whether a save makes files of this name, and so may remove them."""
    return bool(manifest.FILE_NAME.fullmatch(name) or _DRAFT_NAME.fullmatch(name))


def is_under_way(folder: Path, token: str) -> bool:
    """Whether this rank sees the draft that rank 0 has opened, not just a folder of its name."""
    return _partial_manifest(folder, token).exists()


def _partial_manifest(folder: Path, token: str) -> Path:
    return folder / f"{token}-manifest.partial"


def check_replaceable(path: Path) -> None:
    """Raise unless `path` is free, an empty folder, or one of our checkpoints."""
    if not path.exists():
        return
    refusal = f"{path} exists and is not a samestep checkpoint, so it was left alone."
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
    """A save under way. From `open` to `close`, other saves to the same path wait.

    Attributes:
        folder: where its files go.
        token: what their names start with.
    """

    def __init__(self, path: Path) -> None:
        self._given, self._path, self.token = path, path.resolve(), os.urandom(4).hex()
        self.folder, self._thread = self._path, threading.get_ident()
        self._descriptor: int | None = None
        self._begun = self._committed = False

    def open(self) -> None:
        """Wait for this save's turn."""
        check_replaceable(self._given)
        for draft in _open_drafts():
            draft.give_way_to(self._path)
        _drafts[self.token] = self
        self._lock()
        self._remove_unlisted()  # what a killed save left may be what fills the disk
        _partial_manifest(self.folder, self.token).touch(exist_ok=False)
        self._begun = True

    def commit(self, contents: manifest.Manifest) -> None:
        partial = _partial_manifest(self.folder, self.token)
        with partial.open("r+b", buffering=0) as file:
            write_at(file.fileno(), contents.to_bytes(), 0)
            os.fsync(file.fileno())
        _sync(self.folder)
        os.replace(partial, self.folder / manifest.NAME)
        self._committed = True
        _sync(self.folder)
        if self.folder != self._path:
            os.rename(self.folder, self._path)
            self.folder = self._path
            _sync(self._path.parent)

    def was_overtaken(self) -> bool:
        """Whether another save, which could not wait, has cleared this one's files away."""
        if self._descriptor is None:
            return False
        if self.folder != self._path and not self.folder.exists():
            return True
        return self._begun and not self._committed and not is_under_way(self.folder, self.token)

    def close(self) -> None:
        """Remove the old files after a commit, and the new ones without. It may be repeated."""
        if self._descriptor is None:
            return
        with contextlib.suppress(OSError):  # the next save tries again
            if self._committed and self.folder != self._path:
                (self.folder / manifest.NAME).unlink()
            self._remove_unlisted(prefix="" if self._committed else self.token)
            if self.folder != self._path:
                self.folder.rmdir()
        self._unlock()  # closing would not, while a forked process has the descriptor too
        self.forget()

    def give_way_to(self, path: Path) -> None:
        """Unlock if this thread is starting another save, as in a signal handler, to `path`."""
        if (self._path, self._thread) == (path, threading.get_ident()):
            self._unlock()

    def forget(self) -> None:
        """Drop the descriptor, and leave the lock and the files as they are."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _lock(self) -> None:
        import fcntl

        def current() -> Path:
            hidden = self._path.with_name(f".{self._path.name}.samestep-partial")
            return self._path if self._path.exists() else hidden

        while True:
            self.folder = folder = current()
            folder.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
            try:
                self._descriptor = descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            except FileNotFoundError:
                if folder.is_symlink():
                    raise
                continue
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # While we waited, another save may have renamed the folder or removed it.
            with contextlib.suppress(FileNotFoundError):
                if folder == current() and os.path.samestat(os.fstat(descriptor), folder.stat()):
                    return
            self.close()

    def _unlock(self) -> None:
        import fcntl

        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _remove_unlisted(self, prefix: str = "") -> None:
        ours = filter(is_our_file, os.listdir(self.folder))
        names = [name for name in ours if name.startswith(prefix)]
        for token in {name.partition("-")[0] for name in names}:
            _partial_manifest(self.folder, token).unlink(missing_ok=True)
        # Now none of these can join the manifest, so what it does not list is safe to remove.
        listed = set()
        if (self.folder / manifest.NAME).exists():
            try:
                listed = {entry.name for entry in manifest.read(self.folder).files}
            except CheckpointError:
                return  # its files may yet be rescued, until a new checkpoint is in place
        for name in set(names) - listed:
            (self.folder / name).unlink(missing_ok=True)


_drafts: weakref.WeakValueDictionary[str, Draft] = weakref.WeakValueDictionary()


def _open_drafts() -> list[Draft]:
    return [draft for reference in _drafts.valuerefs() if (draft := reference())]


def _forget_the_parents_drafts() -> None:
    for draft in _open_drafts():
        draft.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_drafts)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not every file system syncs folders
            raise
    finally:
        os.close(descriptor)
