"""Checkpoints of `shard_state` on two of XLA's replicas."""

# ruff: noqa: F401 (pytest collects what is imported)

from tests.checkpoints.test_shard_state import test_state_goes_from_parts_to_whole_and_back
