"""An optimizer's live state: its slots, the store that owns them, and their shards."""

from samestep.state.slots import Slot

__all__ = ["Slot"]
