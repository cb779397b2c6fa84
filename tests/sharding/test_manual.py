"""The manual's computed figures are those of the formula that the benchmark confirms."""

from pathlib import Path

from benchmarks.sharding import computed_table

PAGE = Path(__file__).parents[2] / "docs" / "evidence.md"


def test_the_table_for_large_models_follows_the_formula():
    assert f"<!-- computed -->\n{computed_table()}\n<!-- end -->" in PAGE.read_text("utf-8")
