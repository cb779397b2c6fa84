"""Everyday loops, on which `strict` must pass nothing that Cerebras fails."""

from benchmarks.patterns import inputs, logs, training  # noqa: F401
from benchmarks.patterns.kit import PATTERNS

__all__ = ["PATTERNS"]
