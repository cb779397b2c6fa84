"""What the guides say of their scripts, beyond that they run."""

from tests.guides import assert_first_script_resumes_on_two_ranks, assert_recipes_run


def test_the_first_script_resumes_on_two_ranks(tmp_path):
    assert_first_script_resumes_on_two_ranks("cpu", tmp_path)


def test_the_recipes_keep_the_vendors_rules(tmp_path):
    assert_recipes_run("strict", tmp_path)
