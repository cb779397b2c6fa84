"""A model that a release pickled has Cerebras's hook, and trains on."""

from tests.core import released_runs


def test_a_pickled_model_goes_on(cpu_mode):
    for folder in released_runs.folders("cerebras:cpu", 1):
        cpu_mode.run(released_runs.check_pickled_model, folder)


def test_a_new_pickle_names_only_what_is_listed(cpu_mode):
    cpu_mode.run(released_runs.check_names_in_a_run)
