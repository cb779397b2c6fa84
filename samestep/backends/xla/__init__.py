"""The XLA adapter."""

from samestep.backends.xla.backend import XLABackend

__all__ = ["XLABackend"]  # pickled optimizers name it by this path
