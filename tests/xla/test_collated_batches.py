"""Collated batches on two replicas."""

from tests.ranks.test_collated_batches import *  # noqa: F403
