"""Warnings are for what is right, but slow or surprising. A wrong result raises."""

import contextlib
import os
import sys
import traceback
import warnings

import torch

_PACKAGES = (os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))
_MACHINERY = (*_PACKAGES, contextlib.__file__, "<frozen")


class SamestepWarning(UserWarning):
    """The result is right, but slower or other than you may expect. All our warnings are these."""


class NumericalWarning(SamestepWarning, RuntimeWarning):
    """An algorithm has met numbers that it cannot use, and has gone on without them."""


def warn(message: str, category: type[SamestepWarning] = SamestepWarning) -> None:
    """Warn at the innermost line that is neither ours nor torch's."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]  # noqa: SLF001
    users = (depth for depth, file in enumerate(files, 1) if not file.startswith(_MACHINERY))
    warnings.warn(message, category, stacklevel=next(users, 2))
