"""What a release stored on two ranks goes on, on two ranks."""

import pickle

import pytest

import samestep as ss
from tests.core import released_runs
from tests.core.released_runs import folders, runs_on
from tests.support import assert_agree


@pytest.mark.parametrize("run", runs_on(2))
def test_a_checkpoint_goes_on(pool, run):
    for folder in folders("cpu", 2, run):
        pool.run(released_runs.check_checkpoint, folder, run)


@pytest.mark.parametrize("run", ["later-pass", "own-generator", "iterable", "own-shards"])
def test_a_position_goes_on(pools, run):
    for folder in folders("cpu", 2, run):
        pools("cpu", 2).run(released_runs.check_position, folder, run)


@pytest.mark.parametrize("run", ["later-pass", "iterable", "portable"])
def test_a_checkpoint_of_one_rank_goes_on(pools, run):
    for folder in folders("cpu", 1, run):
        pools("cpu", 2).run(released_runs.check_checkpoint_on_other_ranks, folder, run)


def test_a_pickled_model_goes_on_alone_and_with_its_run(pool):
    for folder in folders(pool.backend, 2):
        pool.run(released_runs.check_pickled_model, folder)
        pool.run(released_runs.check_pickled_run, folder)


def test_a_new_pickle_names_only_what_is_listed(pool):
    pool.run(released_runs.check_names_in_a_run)


def step_in_a_plain_loop(backend, folder):
    stored = released_runs._stored(folder, backend)["pickles"]
    objects = pickle.loads(stored["objects"])
    step = released_runs._step_of(backend, objects)
    for n in range(3, 6):
        step(released_runs._inputs(released_runs.ROWS[n : n + 8]).chunk(2)[backend.rank])
    assert_agree(released_runs._outcome(objects), stored["later"])


def test_pickled_batch_norm_is_synchronized_on_ranks_that_have_run_no_collective():
    for folder in folders("cpu", 2):
        ss.launch(step_in_a_plain_loop, "cpu", 2, [folder])
