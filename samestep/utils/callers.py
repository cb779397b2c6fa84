"""Tells users' code from ours and from torch's, to name a line in an error or a warning."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep._errors import SamestepWarning


class Site(NamedTuple):
    file: str
    line: int


NOWHERE = Site("<unknown>", 0)
#: Each is called with every line that `calling_site` names, while that line is running.
site_listeners: list[Callable[[Site], None]] = []
VENDOR_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("torch_xla", "cerebras"))

_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_TORCH, _NUMPY = (os.path.join(package.__path__[0], "") for package in (torch, np))
OURS_AND_TORCHS = (_OURS, _TORCH)
_STANDARD = sysconfig.get_path("stdlib") + os.sep
# These are written as a user would write them, so an error may point into them.
_OUR_WORKLOADS = tuple(os.path.join(_OURS, name, "") for name in ("optimizers", "compat_tests"))
_INSTRUMENTS = os.path.join(_OURS, "compat_tests", "comparing", "")


@functools.cache
def is_user_code(file: str) -> bool:
    """Whether a file can belong to a model or an optimizer, and not to a library beneath them."""
    if file.startswith((_TORCH, _NUMPY, _OURS)) or file.endswith(f"{os.sep}typing_extensions.py"):
        return file.startswith(f"{_TORCH}optim{os.sep}") and not file.endswith("optimizer.py")
    if _is_vendors(file):
        return f"{os.sep}optim{os.sep}" in file
    return "-packages" + os.sep in file or not file.startswith((_STANDARD, "<frozen"))


@functools.cache
def can_be_at_fault(file: str) -> bool:
    if file.startswith(_OUR_WORKLOADS):
        return os.path.basename(file) != "ema.py" and not file.startswith(_INSTRUMENTS)
    return is_user_code(file) and not (_is_vendors(file) and file.endswith("optimizer.py"))


def _is_vendors(file: str) -> bool:
    return "-packages" + os.sep in file and any(folder in file for folder in VENDOR_FOLDERS)


def calling_site() -> Site:
    """The innermost line above the caller that belongs to a model or an optimizer."""
    for frame, line in traceback.walk_stack(sys._getframe(2)):  # noqa: SLF001
        if can_be_at_fault(frame.f_code.co_filename):
            site = Site(frame.f_code.co_filename, line or 0)
            for listener in site_listeners:
                listener(site)
            return site
    return NOWHERE


def raising_site(error: BaseException, among: Callable[[str], bool] = can_be_at_fault) -> Site:
    """The innermost line of `error`'s traceback whose file `among` accepts."""
    frames = traceback.walk_tb(error.__traceback__)
    sites = [Site(_absolute_path(frame.f_code.co_filename), line) for frame, line in frames]
    return next((site for site in reversed(sites) if among(site.file)), NOWHERE)


def _absolute_path(file: str) -> str:
    # Cerebras rebuilds tracebacks from its IR, where files are named from an entry of sys.path.
    paths = (os.path.abspath(os.path.join(folder, file)) for folder in sys.path)
    return next(filter(os.path.exists, paths), file)


def definition_site(function: Any) -> Site:
    """The first line of `function`, inside any decorators."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return NOWHERE if code is None else Site(code.co_filename, code.co_firstlineno)


def warn(message: str, category: type[SamestepWarning] = SamestepWarning) -> None:
    """Warn at the innermost line that is neither ours nor torch's. A wrong result must raise."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]  # noqa: SLF001
    machinery = (*OURS_AND_TORCHS, contextlib.__file__, "<frozen")
    users = (depth for depth, file in enumerate(files, 1) if not file.startswith(machinery))
    warnings.warn(message, category, stacklevel=next(users, 2))
