"""`Batches`, the resumable iterator that `backend.batches` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from samestep._errors import UsageError
from samestep.data.epochs import EpochReader
from samestep.data.loaders import LoaderSource
from samestep.data.position import Position
from samestep.data.read_plan import ReadPlan
from samestep.utils.callers import warn
from samestep.utils.modes import unseen

_END = object()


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
        self._iterations: Any = None

    def __iter__(self) -> Iterator[Any]:
        if self._is_spent:
            warn("These batches have all been given. Call backend.batches() anew for each epoch.")
        return self if self._iterations is None else self._for_loop()

    def _for_loop(self) -> Iterator[Any]:
        """An iterator that the loop alone refers to, so that a `break` ends the open step."""
        self._iterations.in_for_loop = True
        try:
            while (batch := next(self, _END)) is not _END:
                yield batch
        finally:
            self._iterations.in_for_loop = False
            self._iterations.leave()

    def __next__(self) -> Any:
        if self._resumed_at is None:
            self._resumed_at = self._position.given(self._steps)
        if self._iterations is None:
            return self._load()
        try:
            self._iterations.before_loading()
        except BaseException:  # the step was refused
            self.close()
            raise
        try:
            return self._iterations.begin(self._load())
        except BaseException:
            self._iterations.leave()
            raise

    def _load(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._is_spent = True
            raise

    def __del__(self) -> None:
        if self._iterations is not None:
            self._iterations.leave()

    def __len__(self) -> int:
        """How many batches it gives in all, without those that were given before a load."""
        done = self._position.given(self._steps) if self._resumed_at is None else self._resumed_at
        total = _length(self._position, self._steps)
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

    def as_steps(self, iterations: Callable[[Callable[[], int | None]], Any]) -> Batches:
        """For the library: have `iterations(most)` told of each. `most()` bounds their number."""
        self._iterations = iterations(partial(_most, self._position, self._steps))
        return self

    def close(self) -> None:
        """End the run early. Its position can still be saved."""
        if self._iterations is not None:
            self._iterations.leave()
        getattr(self._batches, "close", lambda: None)()
        self._position.cursor.release()

    def state_dict(self) -> dict[str, Any]:
        """The position: the batches given so far, and the RNG states that ordered them."""
        with unseen():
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


def _length(position: Position, steps: int | None) -> int | None:
    with unseen():
        return position.length() if steps is None else steps


def _most(position: Position, steps: int | None) -> int | None:
    """How many batches a run has left, counting the one that it has just given."""
    total = _length(position, steps)
    return None if total is None else total - position.given(steps) + 1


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
