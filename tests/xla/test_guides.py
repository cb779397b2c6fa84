"""The guides' scripts, on real XLA."""

from tests.guides import assert_first_script_resumes_on_two_ranks, assert_recipes_run


def test_the_first_script_resumes_on_two_ranks(tmp_path):
    assert_first_script_resumes_on_two_ranks("xla", tmp_path)


def test_the_recipes_run(tmp_path):
    assert_recipes_run("xla", tmp_path, without=["peft"])  # which this environment lacks
