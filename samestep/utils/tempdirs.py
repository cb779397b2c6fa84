"""Temporary folders for what cannot take just any path: a socket, or a vendor's shell command."""

from __future__ import annotations

import contextlib
import re
import tempfile

from samestep._errors import SetupError


def plain_folder(longest: int = 1000) -> tempfile.TemporaryDirectory[str]:
    """A private folder whose path needs no quoting: in `$TMPDIR` if that allows, else in /tmp."""
    for parent in (tempfile.gettempdir(), "/tmp", "/var/tmp"):
        if re.fullmatch(r"[\w./-]+", parent, re.ASCII) and len(parent) <= longest:
            with contextlib.suppress(OSError):
                return tempfile.TemporaryDirectory(prefix="samestep-", dir=parent)
    raise SetupError(
        f"Neither {tempfile.gettempdir()} nor /tmp will do for temporary files. Set TMPDIR to a "
        f"writable folder whose path has at most {longest} letters, digits, dots and dashes."
    )
