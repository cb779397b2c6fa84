"""The backend interface, and one adapter a vendor. These names are for backend authors."""

from samestep.backends.base import Backend, Capabilities
from samestep.backends.batches import Batches
from samestep.backends.inspector import Inspector, Lowering
from samestep.distributed.collectives import Group, Pending
from samestep.distributed.transport import Transfer, Transport

__all__ = [
    "Backend",
    "Batches",
    "Capabilities",
    "Group",
    "Inspector",
    "Lowering",
    "Pending",
    "Transfer",
    "Transport",
]
