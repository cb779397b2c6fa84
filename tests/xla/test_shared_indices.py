"""Shared indices on two replicas, whose shares must have equal shapes."""

from tests.ranks.test_shared_indices import *  # noqa: F403

del test_on_four_ranks_each_reads_a_quarter  # noqa: F821
