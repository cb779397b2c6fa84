"""The backend interface, and one adapter a vendor. These names are for backend authors."""

from samestep.backends.base import Backend, Capabilities
from samestep.backends.inspector import Inspector, Lowering
from samestep.data import Batches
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
