"""What an optimizer remembers: its declaration, and its form on disk."""

from samestep.state.slots import Slot

__all__ = ["Slot"]
