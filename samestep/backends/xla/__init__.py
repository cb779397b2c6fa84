"""The XLA adapter."""

from typing import Any


def __getattr__(name: str) -> Any:
    # Pickled optimizers name it by this path. Importing it sets XLA's flags, which an optimizer
    # that has no backend, and needs only `numerics`, must not.
    if name != "XLABackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from samestep.backends.xla.backend import XLABackend

    return XLABackend
