"""The disk cache of compiled kernels. It is used only if no other user can write to it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_DIGEST = hashlib.sha256().digest_size


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, now or in an earlier run with the same `repr(key)`.

    There is no lock to be left behind: ranks that race each build, and each renames a whole file.
    """
    name, root = hashlib.sha256(repr(key).encode()).hexdigest(), folder()
    if root is None:
        return build()
    with contextlib.suppress(OSError), open(root / name, "rb") as file:
        digest, code = file.read(_DIGEST), file.read()
        if _is_private(os.fstat(file.fileno())) and digest == _digest(name, code):
            return code
    code = build()
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=root) as drafts:
        draft = Path(drafts, name)
        draft.touch(0o600)
        draft.write_bytes(_digest(name, code) + code)
        draft.replace(root / name)
    return code


def folder() -> Path | None:
    """The cache, or None if it cannot be made or others could write to it."""
    try:
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samestep/kernels")
        path.mkdir(0o700, parents=True, exist_ok=True)
        return path if _is_private(path.stat()) else None
    except (OSError, RuntimeError):  # the latter if there is no home
        return None


def _is_private(status: os.stat_result) -> bool:
    return hasattr(os, "geteuid") and status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
