"""The parts of a loop itself: its place in the data, and its random state."""

from __future__ import annotations

from typing import Any

from samestep.backends.base import Backend
from samestep.backends.batches import Batches
from samestep.backends.loop import randomness
from samestep.backends.loop.records import record_of
from samestep.engine.checkpoints.checkpointable import Checkpointable, Loading
from samestep.engine.checkpoints.objects import OwnState, adapts
from samestep.state.parts import Part


@adapts(Batches)
class _BatchesState(OwnState):
    def __init__(self, name: str, target: Batches) -> None:
        super().__init__(name, target)
        self.backend = target.backend
        self.if_absent = f"holds no position for {name}, which start from their beginning."

    def check_state(self, state: Any) -> None:
        self.target.check_state_dict(state)


class RandomState(Checkpointable):
    """What `backend.seed` has set, as it is now. It goes by the keyword `backend`."""

    CLASS_NAME = "RandomState"

    def __init__(self, backend: Backend) -> None:
        super().__init__("backend", backend)
        self.exists = record_of(backend).seeded
        self.if_absent = "holds no random state, so that stays as it is."

    def capture(self) -> Part:
        return Part("object", self.CLASS_NAME, randomness.capture(self.target))

    def check(self, part: Part, backend: Backend) -> Loading:
        return Loading(randomness.restorer(backend, part.state))
