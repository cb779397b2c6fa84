"""Mends of the calls that Python makes. Those of ATen operators are in `quirks.rewrites`.

`table` lists them by vendor, and `mender` puts them in force. No vendor is imported here,
so that `strict` can apply the same ones.
"""

from samestep.quirks.mends.mender import Mender, is_suspended, suspended

__all__ = ["Mender", "is_suspended", "suspended"]
