"""Saves and loads on two XLA replicas leave nothing out."""

from tests.checkpoints.test_whole_on_ranks import (  # noqa: F401
    test_a_pruned_run_is_saved_inside_applied_and_loaded_in_place,
    test_portable_dropout_resumes_without_the_backend_being_passed,
)
