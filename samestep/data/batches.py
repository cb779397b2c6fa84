"""`Batches`, the resumable iterator that `backend.batches` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from samestep._errors import UsageError
from samestep.data.epochs import EpochReader
from samestep.data.loaders import LoaderSource
from samestep.data.position import Position
from samestep.data.read_plan import ReadPlan
from samestep.utils.callers import warn


class Batches(Iterator[Any]):
    """An iterator over a rank's batches, which `samestep.save` and `load` can resume. Only
    `Backend.batches` makes one.

    Attributes:
        backend: the one that gave it.
    """

    def __init__(
        self, backend: Any, position: Position, batches: Iterator[Any], steps: int | None = None
    ) -> None:
        """`batches` must advance `position`, and not read it before its first batch."""
        self.backend, self._position, self._batches = backend, position, batches
        self._steps = steps
        self._resumed_at: int | None = None  # the batches given before a load, once begun
        self._is_spent = False

    def __iter__(self) -> Batches:
        if self._is_spent:
            warn("These batches have all been given. Call backend.batches() anew for each epoch.")
        return self

    def __next__(self) -> Any:
        if self._resumed_at is None:
            self._resumed_at = self._position.given(self._steps)
        try:
            return next(self._batches)
        except StopIteration:
            self._is_spent = True
            raise

    def __len__(self) -> int:
        """How many batches it gives in all, without those that were given before a load."""
        done = self._position.given(self._steps) if self._resumed_at is None else self._resumed_at
        total = self._position.length() if self._steps is None else self._steps
        if total is None:
            raise TypeError("The loader has no length, so its batches have none. Pass steps=.")
        return max(total - done, 0)

    def __bool__(self) -> bool:
        return True

    @property
    def done(self) -> int:
        """How many batches the run has given, counting those before it was resumed."""
        return self._position.done

    def through(self, transform: Callable[[Iterator[Any]], Iterator[Any]]) -> Batches:
        """For an override of `batches`: the same run, by a generator that does not read ahead."""
        return Batches(self.backend, self._position, transform(self._batches), self._steps)

    def close(self) -> None:
        """End the run early. Its position can still be saved."""
        getattr(self._batches, "close", lambda: None)()
        self._position.cursor.release()

    def state_dict(self) -> dict[str, Any]:
        """The position: the batches given so far, and the RNG states that ordered them."""
        return self._position.state()

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise a `ValueError` if `load_state_dict` would."""
        if self._resumed_at is not None:
            raise ValueError("The batches have begun. Load into new ones, from backend.batches().")
        self._position.parse(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from another run's position. Call it before taking the first batch."""
        self.check_state_dict(state)
        self._position.load(state)


def stream(
    source: LoaderSource,
    steps: int | None,
    plan: ReadPlan | None = None,
    position: Position | None = None,
    upload: Callable[[Any], Any] | None = None,
) -> Iterator[Any]:
    """One epoch over the loader, or `steps` batches from as many epochs as that takes.

    Batches that can be read early are given to `upload` then.
    """
    reader = EpochReader(source, plan or ReadPlan())
    return (position or Position(source)).iterate(reader, steps, upload)


def check_steps(steps: int | None) -> None:
    """Refuse a number of steps that no backend could run."""
    if steps is not None and (not isinstance(steps, int) or steps < 0):
        raise UsageError(f"steps must be a whole number, or None for one epoch, not {steps!r}.")
