"""Three ranks, among which no batch of 8 divides."""

import pytest

from tests.ranks.test_loop import (  # noqa: F401
    test_a_global_mean_is_that_of_the_whole_batch,
    test_batch_norm_uses_the_whole_batch,
    test_each_example_is_evaluated_once,
    test_masks_follow_the_examples_through_any_layout,
    test_one_script_gives_one_curve,
)


@pytest.fixture(scope="module")
def pool(pools):
    return pools("cpu", 3)
