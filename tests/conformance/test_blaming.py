"""The generator of strict's table blames the feature that is at fault, and no other call."""

from samestep.quirks.forms import Form
from tools.operations_table.blaming import rows_from
from tools.operations_table.replaying import Replay


def form(operator, *options, details=(), caller=None):
    return Form(operator, frozenset(options), frozenset(details), caller or operator)


def faults(*probes, explained=False):
    replays = [Replay(verdict, "", frozenset(forms), explained, "") for verdict, *forms in probes]
    return [
        (name, word, set(cause))
        for name, word, cause in rows_from(replays)
        if word not in ("ok", "fragile")
    ]


def test_an_operator_that_never_passes_is_blamed_whole_and_its_neighbours_are_not():
    probes = ("ok", form("mul")), ("slow", form("mul", caller="det"), form("lu", caller="det"))
    assert faults(*probes) == [("lu", "slow", set())]


def test_the_feature_that_the_failures_share_is_blamed():
    assert faults(
        ("ok", form("sort", details=["1-D"])),
        ("failing", form("sort", "stable", details=["2-D"])),
        ("failing", form("sort", "stable", details=["3-D"])),
    ) == [("sort", "failing", {"stable"})]


def test_two_features_that_fail_only_together_are_blamed_together():
    probes = ("ok", form("add", "a")), ("ok", form("add", "b")), ("failing", form("add", "a", "b"))
    assert faults(*probes) == [("add", "failing", {"a", "b"})]


def test_a_function_whose_parts_all_pass_is_blamed_by_its_name():
    parts = form("mul", caller="cov"), form("sum", caller="cov")
    found = faults(("ok", form("mul"), form("sum"), form("mul", "a")), ("failing", *parts))
    assert found == [("sum", "failing", {"called by cov"})]  # the rarer one


def test_a_pass_does_not_clear_a_form_that_was_once_wrong():
    tied = form("cummax", "integers")
    assert faults(("ok", tied), ("wrong", tied)) == [("cummax", "wrong", {"integers"})]


def test_a_failure_that_strict_foresees_anyway_blames_nothing():
    assert faults(("failing", form("narrow")), explained=True) == []
