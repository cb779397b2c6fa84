"""The tests of gradients and replicas that apply to XLA, on two of its replicas."""

# ruff: noqa: F401 (pytest collects what is imported)

import pytest
import torch

import samestep as ss
from tests.ranks.bodies import on_ranks
from tests.ranks.test_gradients import (
    test_a_backward_that_fails_midway,
    test_a_hook_that_zeroes_rows_through_data,
    test_a_use_inside_a_window_gets_the_mean,
    test_a_weight_that_is_used_only_as_a_sum,
    test_a_window_that_the_model_clears,
    test_clipping_gradients_that_were_set_by_hand_is_refused,
    test_gradients_that_every_rank_replaces_after_backward,
    test_layers_that_are_unfrozen_later,
    test_more_passes_than_the_window_has,
)
from tests.ranks.test_replicas import (
    build,
    own_values,
    test_a_rate_set_from_a_local_loss_is_found_within_100_steps,
    test_a_weight_that_differs_is_named_at_the_first_step,
    test_the_check_can_be_turned_off,
    test_weights_that_join_later_get_rank_0s_values,
    train,
)


@on_ranks
def test_a_gradient_edited_in_place_is_found_by_the_replica_check(backend):
    model, optimizer = build(backend)
    with pytest.raises(ss.DivergenceError, match=r"parameter 1\.bias .*`\.grad` changed"):
        train(
            backend, model, optimizer, 1, lambda _: model[1].bias.grad.add_(own_values(backend, 4))
        )


@on_ranks
def test_the_replica_check_compiles_nothing_after_step_2(backend):
    model, optimizer = build(backend, width=5000)
    inputs, compilations = own_values(backend, 5, 4), []

    @backend.step
    def step():
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(104):
        step()
        compilations.append(backend.inspector.graph_counts()["compilations"])
    assert compilations[1] == compilations[-2]
