"""The `strict` backend: plain torch on the CPU, under the rules of XLA and the wafer."""

from samestep.backends.strict.backend import StrictBackend

__all__ = ["StrictBackend"]
