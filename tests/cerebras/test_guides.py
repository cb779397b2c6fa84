"""The manual's recipes, through the vendor's tracer."""

from tests.guides import assert_recipes_run


def test_the_recipes_lower(tmp_path):
    # This environment has no peft, and the tracer saves nothing to load.
    assert_recipes_run("cerebras:validate", tmp_path, without=["peft", "ss.load"])
