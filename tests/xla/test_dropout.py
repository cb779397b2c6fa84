"""Portable dropout on two replicas."""

from tests.ranks.test_dropout import *  # noqa: F403
