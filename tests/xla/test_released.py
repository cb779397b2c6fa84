"""What a release stored goes on, on XLA. Replicas that are threads could not be pickled."""

import samestep as ss
from tests.core import released_runs
from tests.core.released_runs import folders


def test_a_pickled_model_goes_on_alone_and_with_its_run():
    for folder in folders("xla", 1):
        released_runs.check_pickled_model(ss.get_backend("xla"), folder)
        released_runs.check_pickled_run(ss.get_backend("xla"), folder)


def test_a_checkpoint_with_portable_dropout_goes_on(pool):
    for folder in folders("cpu", 2, "portable"):
        pool.run(released_runs.check_checkpoint_on_other_ranks, folder, "portable")


def test_a_new_pickle_names_only_what_is_listed():
    released_runs.check_names_in_a_run(ss.get_backend("xla"))
