"""How the suite judges an outsider's optimizer that owns its exchange."""

import json

import pytest

import samestep as ss
from samestep.backends.inspector import Lowering
from samestep.cli import main
from samestep.compat_tests.trials.observing import find_frozen
from samestep.compat_tests.trials.subjects import subject
from samestep.compat_tests.trials.trial import Trial
from tests.conformance.broken_optimizers import Momentum, Squashing
from tests.conformance.registering import registered

ENTRY_POINTS = """
[samestep.optimizers]
proven = tests.conformance.broken_optimizers:Squashing
unproven = tests.conformance.broken_optimizers:SquashingWithoutReference
"""


@pytest.mark.parametrize(("ranks", "verdict"), [(1, "self"), (2, "skip")])
def test_it_passes_by_its_reference_and_says_so_if_it_has_none(
    ranks, verdict, tmp_path, monkeypatch, capfd
):
    (metadata := tmp_path / "exchanges-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: exchanges\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    command = f"conform --backend cpu --ranks {ranks} -k proven --json --markdown"
    assert main([*command.split(), str(tmp_path / "out.md")]) == 0
    matrix = json.loads(capfd.readouterr().out)["matrix"]
    assert {check for check, cell in matrix["proven"].items() if cell != "pass"} == {"graphs"}
    assert matrix["unproven"] == matrix["proven"] | {"reference": verdict, "guards": verdict}
    assert f"{verdict}: the optimizer has no reference" in (tmp_path / "out.md").read_text().lower()


class Signs(ss.SignSGD):
    pass


class Votes(ss.SignSGD):
    def __init__(self, params, lr):
        super().__init__(params, lr, majority_vote=True)


@pytest.mark.parametrize(
    ("optimizer", "owns"), [(Momentum, False), (Squashing, True), (Signs, False), (Votes, True)]
)
def test_who_owns_an_exchange(optimizer, owns):
    with registered(optimizer) as name:
        assert subject(name).own_exchange is owns


def test_a_lowered_step_must_carry_the_shared_slots(tmp_path):
    slots = [f"optimizer.state.{n}.{slot}" for n in (0, 1) for slot in ("step", "error", "mix")]
    carried = frozenset([*slots, "model.values.0", "model.values.1", "optimizer.updates"])
    lowering = Lowering(tmp_path, carried, constant=frozenset(["optimizer.pace"]), frozen=0)
    with registered(Squashing) as name:
        trial = Trial(name, ranks=1, float64=False, guarded=True)
        assert find_frozen(ss.Backend(), trial, lowering) == ["shared pace"]
