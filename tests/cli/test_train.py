"""`samestep train`. The vendors' own folders compare their curves with the CPU's."""

import pytest
import torch

from samestep.cli import main
from samestep.compat_tests.workloads.recipes import RECIPES
from samestep.compat_tests.workloads.training import Settings, train
from tests.curves import assert_follows_the_cpu, cpu_report
from tests.support import samestep, samestep_json


@pytest.mark.parametrize("optimizer", RECIPES)
def test_every_optimizer_learns_the_digits(optimizer):
    assert cpu_report(Settings(optimizer)).accuracy >= 0.95


def test_two_ranks_follow_the_curve_of_one(pool):
    assert_follows_the_cpu(lambda settings: pool.run(train, settings)[0])


def test_json_is_one_object():
    run = samestep_json("train", "--backend", "horovod", "--ranks", 2, "--steps", 3, "--seed", 5)
    assert (run["backend"], run["evidence"], run["ranks"]) == ("horovod", "vendor-cpu", 2)
    assert run["losses"] == pytest.approx(cpu_report(Settings(steps=3, seed=5)).losses, abs=1e-4)
    assert run["losses"] != pytest.approx(cpu_report(Settings(steps=3, seed=0)).losses, abs=1e-4)


def test_people_see_progress_then_a_summary():
    done = samestep("train", "--backend", "cpu", "--steps", 5)
    assert "5/5" in done.stderr
    assert all(word in done.stdout for word in ("CPU", "hardware", "held-out"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend tpu", "cerebras:validate"),
        ("--optimizer LARS", "signsgd"),
        ("--backend xla", "pip install torch==2.9.0 torch-xla"),
        ("--backend cerebras", "pip install cerebras-pytorch"),
        ("--backend cpu --ranks 5", "cannot be split evenly among 5 ranks"),
        ("--steps 0", "--steps must be between"),
        ("--ranks 0", "--ranks must be between"),
        pytest.param(
            "--backend cuda",
            "select the cpu backend",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_bad_input_gets_one_message_and_status_2(flags, message, capsys):
    with pytest.raises(SystemExit) as raised:
        raise SystemExit(main(["train", *flags.split()]))
    assert raised.value.code == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
