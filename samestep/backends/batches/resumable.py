"""What `backend.batches` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from samestep.backends.batches.ahead import PassesAhead
from samestep.backends.batches.passes import LoaderSource, Passes, SharedPasses, Sharing
from samestep.backends.batches.position import Position


class Batches(Iterator[Any]):
    """An iterator over a rank's batches, which `samestep.save` and `load` can resume. Only
    `Backend.batches` makes one.

    Attributes:
        backend: the one that gave it.
    """

    def __init__(self, backend: Any, position: Position, batches: Iterator[Any]) -> None:
        """`batches` must move `position` on, and not look at it before its first batch."""
        self.backend, self._position, self._batches = backend, position, batches
        self._begun = False

    def __next__(self) -> Any:
        self._begun = True
        return next(self._batches)

    @property
    def done(self) -> int:
        """How many batches the run has given, counting those before it was resumed."""
        return self._position.done

    def through(self, transform: Callable[[Iterator[Any]], Iterator[Any]]) -> Batches:
        """For an override of `batches`: the same run, by a generator that does not read ahead."""
        return Batches(self.backend, self._position, transform(self._batches))

    def close(self) -> None:
        """End the run early. Its position can still be saved."""
        getattr(self._batches, "close", lambda: None)()

    def state_dict(self) -> dict[str, Any]:
        """The position: the batches given so far, and the random states that ordered them."""
        return self._position.state()

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise a `ValueError` if `load_state_dict` would."""
        if self._begun:
            raise ValueError(
                "These batches have begun. Load into new ones, from backend.batches()."
            )
        self._position.parse(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from another run's position. Call it before taking the first batch."""
        self.check_state_dict(state)
        self._position.load(state)


def stream(
    source: LoaderSource,
    steps: int | None,
    sharing: Sharing | None,
    position: Position | None = None,
    upload: Callable[[Any], Any] | None = None,
) -> Iterator[Any]:
    """One pass over the loader, or `steps` batches from as many passes as that takes.

    Batches that can be read early are given to `upload` then.
    """
    passes = Passes(source) if sharing is None else SharedPasses(source, sharing)
    if upload is not None:
        passes = PassesAhead(passes, upload)
    return (position or Position(source)).through(passes, steps)
