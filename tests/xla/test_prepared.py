"""Prepared models on two replicas, where buffers and gradients travel inside the graph."""

# ruff: noqa: F401 (pytest collects what is imported)

import pytest

from tests.ranks.bodies import on_ranks
from tests.ranks.test_joining import test_new_parameters_alone_in_a_pass_get_the_mean
from tests.ranks.test_prepared import (
    LOOPS,
    assert_follows_one_process,
    test_a_graph_with_batch_norm_may_be_used_twice,
    test_an_example_has_one_result_on_whichever_rank,
    test_buffers_follow_rank_0s_through_a_resume,
)


@pytest.mark.parametrize("loop", ["torch's", "ours", "by_hand", "from_autograd_grad"])
@on_ranks
def test_any_loop_follows_one_process(backend, loop):
    assert_follows_one_process(backend, LOOPS[loop])
