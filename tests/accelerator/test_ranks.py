"""Gradients and buffers on two ranks of a device whose values the host avoids reading."""

# ruff: noqa: F401 (pytest collects what is imported)

import pytest

from tests.ranks.test_gradients import (
    test_a_use_inside_a_window_gets_the_mean,
    test_clipping_gradients_that_were_set_by_hand_is_refused,
    test_gradients_that_every_rank_replaces_after_backward,
)
from tests.ranks.test_joining import test_one_rank_may_move_a_model_to_where_it_is
from tests.ranks.test_prepared import (
    test_an_example_has_one_result_on_whichever_rank,
    test_any_loop_follows_one_process,
    test_buffers_follow_rank_0s_through_a_resume,
)
from tests.sharding.test_loops import test_gradients_that_only_some_ranks_have
from tests.sharding.test_rules import test_a_false_claim_changes_no_step


@pytest.fixture(scope="module")
def pool(devices):
    return devices["two simulated"]
