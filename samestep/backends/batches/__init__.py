"""Turns a user's loader into each rank's stream of batches."""

from samestep.backends.batches.parts import to_device
from samestep.backends.batches.passes import LoaderSource, Sharing, check_steps, open_loader
from samestep.backends.batches.position import Position
from samestep.backends.batches.resumable import Batches, stream

__all__ = [
    "Batches",
    "LoaderSource",
    "Position",
    "Sharing",
    "check_steps",
    "open_loader",
    "stream",
    "to_device",
]
