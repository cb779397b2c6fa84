"""Small rewrites of the operations that a vendor refuses or gets wrong.

`table` lists them by vendor, and `mender` puts them in force. No vendor is imported here,
so that `strict` can apply the same ones.
"""

from samestep.quirks.mends.mender import Mender, suspended

__all__ = ["Mender", "suspended"]
