"""The backend interface, and one adapter a vendor. These names are for backend authors."""

from samestep.backends.base import Backend, Capabilities
from samestep.backends.collectives import Group, Pending
from samestep.backends.transport import Transfer, Transport

__all__ = ["Backend", "Capabilities", "Group", "Pending", "Transfer", "Transport"]
