"""The ranks that save or load together. They succeed together, or fail with one error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from samestep._errors import CheckpointError, CollectiveError

T = TypeVar("T")


@dataclass(frozen=True)
class Participants:
    """By default one process. `gather` returns every rank's value, which JSON must hold."""

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]

    def attempt(self, doing: str, work: Callable[[], T]) -> T:
        """This rank's result of `work`. If it raised on any rank, every rank raises."""
        try:
            try:
                result = work()
            except OSError as error:
                raise CheckpointError(f"{doing} failed: {error}.") from error
        except CollectiveError:
            raise
        except Exception as error:
            self.gather(str(error) or repr(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise CheckpointError(f"On rank {rank}: {failure}")
        return result
