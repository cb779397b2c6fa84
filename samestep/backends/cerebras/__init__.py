"""The Cerebras adapter."""

from samestep.backends.cerebras.backend import _announce_model

__all__ = ["_announce_model"]  # pickled models name their hook by this path
