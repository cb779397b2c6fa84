"""Sends samestep along with a loader, since a cluster's workers may not have it.

Their packages come from `pip freeze`, and no index has this one.
"""

from __future__ import annotations

import functools
import io
import operator
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

_INSTALL = """
import atexit, importlib.util, io, shutil, sys, tempfile, zipfile
if importlib.util.find_spec("samestep") is None:
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    sys.path.append(folder)
"""


class WithPackage:
    """Stands for `function`, and is unpickled as that, even where samestep is not installed."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __call__(self) -> Any:
        return self._function()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Package(), self._function), 1)  # unpickled in this order


class _Package:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_INSTALL, {"archive": _archive()})


@functools.cache
def _archive() -> bytes:
    package, packed = Path(__file__).parents[2], io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in package.rglob("*"):
            if "__pycache__" not in path.parts:
                archive.write(path, path.relative_to(package.parent))
    return packed.getvalue()
