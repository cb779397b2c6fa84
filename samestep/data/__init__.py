"""Turns a user's loader into each rank's stream of batches."""

from samestep.data.batches import Batches, stream
from samestep.data.loaders import LoaderSource
from samestep.data.position import Position
from samestep.data.read_plan import ReadPlan, Split

__all__ = ["Batches", "LoaderSource", "Position", "ReadPlan", "Split", "stream"]
