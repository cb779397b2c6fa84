"""The errors and warnings that every layer shares."""

from __future__ import annotations

from collections.abc import Iterable


class SetupError(RuntimeError):
    """This machine cannot do what was asked. The message gives the cause and the remedy."""


class UsageError(ValueError):
    """An argument that a command reports in one line, without a traceback."""


class CollectiveError(RuntimeError):
    """A collective failed, or passed its deadline. The ranks cannot go on together."""


class DivergenceError(RuntimeError):
    """Replicas that should be equal are not. Every rank raises it, and names the difference."""


class CheckpointError(UsageError):
    """A checkpoint cannot be written, read or used here. Nothing was changed."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's files are not as they were written."""


class SamestepWarning(UserWarning):
    """The result is right, but slower or other than you may expect. Our warnings' base class."""


class NumericalWarning(SamestepWarning, RuntimeWarning):
    """An algorithm met numbers that it cannot use, and went on without them."""


def damaged(file: object, how: str) -> DamagedCheckpoint:
    """The error for a `file` that is not as it was written."""
    return DamagedCheckpoint(f"{file} {how}. Copy the checkpoint again, or use an earlier one.")


def every(names: Iterable[object]) -> str:
    return ", ".join(map(str, names))


def abbreviate(names: Iterable[object], limit: int = 6) -> str:
    texts = [str(name)[:120] for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
