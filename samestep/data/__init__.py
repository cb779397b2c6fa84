"""Turns a user's loader into each rank's stream of batches."""

from samestep.data.batch_tree import to_device
from samestep.data.batches import Batches, check_steps, stream
from samestep.data.loaders import LoaderSource, open_loader
from samestep.data.position import Position
from samestep.data.read_plan import ReadPlan, Sharing, Split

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
