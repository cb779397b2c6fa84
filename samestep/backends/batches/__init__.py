"""Turns a user's loader into each rank's stream of batches."""

from samestep.backends.batches.loaders import LoaderSource, open_loader
from samestep.backends.batches.parts import to_device
from samestep.backends.batches.plans import ReadPlan, Sharing, Split
from samestep.backends.batches.position import Position
from samestep.backends.batches.resumable import Batches, check_steps, stream

__all__ = [
    "Batches",
    "LoaderSource",
    "Position",
    "ReadPlan",
    "Sharing",
    "Split",
    "check_steps",
    "open_loader",
    "stream",
    "to_device",
]
