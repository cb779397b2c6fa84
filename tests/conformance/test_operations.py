"""`samestep conform --operations` finds planted faults, and the rewrites are plain torch."""

import sys

import pytest

from samestep.cli import main
from tests.support import ROOT, importing_from, run, samestep, samestep_json

PLANTED = {
    "add": ("right", ""),
    "argmax": ("wrong", "torch.int32"),
    "ceil": ("failing", "crashed"),
    "erf": ("wrong", "Result 0"),
    "floor": ("failing", "[no] floor"),
    "neg": ("wrong", "in place"),
    "nn.functional.dropout": ("right", ""),
    "nonzero": ("dynamic", "fallbacks"),
    "round": ("slow", "fallbacks"),
    "sqrt": ("wrong", "bfloat16"),
    "tanh": ("wrong", "Gradient 0"),
    "trunc": ("failing", "hung"),
}


@pytest.fixture
def faulty(tmp_path):
    """The environment in which an outsider's backend is installed."""
    (metadata := tmp_path / "faulty-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[samestep.backends]\nfaulty = tests.conformance.operation_backends:Faulty\n"
    )
    return importing_from(tmp_path, ROOT)


def test_each_planted_fault_is_found_and_the_rest_still_run(faulty):
    command = "conform", "--backend", "faulty", "--timeout", 20, "--operations", *PLANTED
    census = samestep_json(*command, env=faulty, status=1)
    assert [result["operator"] for result in census["results"]] == list(PLANTED)
    for result in census["results"]:
        verdict, fragment = PLANTED[result["operator"]]
        assert result["verdict"] == verdict, result
        assert fragment in result["sample"] + result["reason"], result
    assert census["tally"] == {"right": 2, "dynamic": 1, "slow": 1, "failing": 3, "wrong": 5}


def test_people_get_the_sample_and_the_reason(faulty):
    command = "conform", "--backend", "faulty", "--operations", "floor", "glu"
    shown = samestep(*command, env=faulty, status=1).stdout
    assert "failing floor(float32[" in shown and "[no] floor" in shown
    assert "1 right, 1 failing" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("nonesuch", "matches 'nonesuch'"), ("--ranks 2", "goes only with"), ("--seed -1", "--seed")],
)
def test_bad_arguments_are_refused(arguments, message, capfd):
    assert main(["conform", "--backend", "cpu", "--operations", *arguments.split()]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize("vendor", ["xla", "cerebras"])
def test_every_rewrite_gives_the_results_and_gradients_of_plain_torch(vendor):
    run(sys.executable, "-m", "tests.conformance.operation_backends", vendor, cwd=ROOT)
