"""Collated batches on two replicas."""

from tests.ranks.test_collated_batches import *  # noqa: F403

del test_strict_s_copy_of_a_batch_hides_no_misplaced_examples  # noqa: F821
