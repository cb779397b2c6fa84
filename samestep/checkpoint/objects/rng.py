"""The parts of a loop itself: its place in the data, and its random state."""

from __future__ import annotations

from typing import Any

from samestep.backends.base import Backend
from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.checkpoint.objects.base import Checkpointable, Loading
from samestep.checkpoint.objects.generic import OwnState, adapts
from samestep.data import Batches
from samestep.loop import seeding
from samestep.loop.loop_state import loop_state


@adapts(Batches)
class _BatchesState(OwnState):
    fits_any_ranks = True  # as far as its own check allows

    def __init__(self, name: str, target: Batches) -> None:
        super().__init__(name, target)
        self.backend = target.backend

    def check_state(self, state: Any) -> None:
        self.target.check_state_dict(state)


class RandomState(Checkpointable):
    """What `backend.seed` has set, as it is now. It goes by the keyword `backend`."""

    CLASS_NAME = "RandomState"

    def __init__(self, backend: Backend) -> None:
        super().__init__("backend", backend)
        self.exists = loop_state(backend).seeded
        self.generators = seeding.generators_of(backend)

    def capture(self) -> SavedObject:
        return SavedObject("object", self.CLASS_NAME, seeding.capture(self.target))

    def check(self, part: SavedObject, backend: Backend) -> Loading:
        return Loading(seeding.restorer(self.target, part.state))
