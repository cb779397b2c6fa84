"""`samestep compare`."""

import json
import math
import shutil
from pathlib import Path

import pytest

from samestep.cli import main
from samestep.cli.gap_plot import plot
from tests.checking import workloads
from tests.support import env_python


@pytest.fixture
def compare(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(factory, flags, status):
        target = [f"{workloads.__file__}:{factory}"] if factory else []
        assert main(["compare", *target, "--steps=4", *flags.split(), "--json"]) == status
        assert not list(tmp_path.iterdir())
        result = json.loads(capfd.readouterr().out)
        return result.get("backends") or result["error"]

    return run


def test_the_digits_agree_on_the_real_vendors(compare):
    pythons = f"--python xla={env_python('xla')} --python cerebras={env_python('cerebras')}"
    rows = compare(None, f"--backends cpu,xla,cerebras:cpu {pythons}", status=0)
    assert [(row["status"], row["evidence"], len(row["gaps"])) for row in rows] == [
        ("reference", "hardware", 0),
        ("agrees", "vendor-cpu", 4),
        ("agrees", "vendor-cpu", 4),
    ]
    assert max(rows[1]["gaps"]) > 0, "XLA rounds differently, so it cannot have run"


def test_it_names_the_first_step_and_tensor_that_differ(capfd):
    assert main(["compare", f"{workloads.__file__}:drifting", "--steps=4"]) == 1
    printed = " ".join(capfd.readouterr().out.split())
    assert "differs first at step 3, in bias, by" in printed
    assert "SGD.step makes another update of gradients that agree, in bias" in printed
    assert "0 ┤ ● ● └" in printed, "the first two steps are the same to the bit"


def test_it_compares_unsaved_buffers_and_names_the_mends(compare):
    cpu, strict = compare("mended", "--backends cpu,strict", status=1)
    assert (cpu["mends"], strict["mends"]) == ([], ["float-fill", "traced-branches"])
    assert strict["first_difference"]["tensor"] == "unsaved"


def test_strict_and_the_tracer_name_the_line_in_a_forward_pass(compare):
    flags = f"--backends strict,cerebras:validate --python cerebras={env_python('cerebras')}"
    for row in compare("unportable", flags, status=1):
        (finding,) = row["findings"]
        assert (finding["kind"], finding["code"]) == ("host-read", "if x.sum() > 0:")


def test_a_crash_or_a_hang_is_a_failed_row_and_the_others_come(compare, tmp_path_factory):
    crashed, cpu = compare("crashing_on_strict", "--backends strict,cpu", status=1)
    assert (crashed["status"], cpu["status"]) == ("failed", "reference")
    assert "SIGKILL" in crashed["error"]

    (stuck := tmp_path_factory.mktemp("bin") / "python").write_text("#!/bin/sh\nsleep 600\n")
    stuck.chmod(0o755)
    flags = f"--backends cpu,xla --python cpu={stuck} --python xla={stuck} --timeout 0.2"
    errors = [row["error"] for row in compare("unseeded", flags, status=1)]
    assert ["not finished after 0.2 s" in error for error in errors] == [True, True]


@pytest.mark.parametrize(
    ("factory", "reason"),
    [("diverging", "NaN from step"), ("by_the_clock", "Two runs of the job on the CPU differ")],
)
def test_what_cannot_be_decided_never_agrees(compare, factory, reason):
    _, row = compare(factory, "--backends cpu,cpu", status=1)
    assert row["status"] == "undecided" and reason in row["error"]


def test_a_tolerance_overrides_the_job_s_own(compare):
    assert compare("drifting", "--tolerance 10", status=0)[1]["status"] == "agrees"


def test_a_run_is_compared_with_one_from_another_machine(compare, tmp_path_factory):
    folder = tmp_path_factory.mktemp("record")
    compare("drifting", f"--backends cpu --record {folder}", status=0)
    recorded, same, other = compare(
        "drifting", f"--backends cpu,strict --against {folder}", status=1
    )
    assert (recorded["backend"], same["status"]) == ("cpu (recorded)", "agrees")
    assert (other["status"], other["culprit"]["step"]) == ("differs", 3)

    shutil.rmtree(folder / "start")  # which has the weights that this factory does not seed
    (_, row) = compare("drifting", f"--backends cpu --against {folder}", status=1)
    assert row["status"] == "undecided" and "`start` folder" in row["error"]


def test_a_stored_record_still_opens(compare):
    folder = Path(__file__).with_name("data") / "record-1"
    recorded, row = compare("waves", f"--backends cpu --against {folder}", status=0)
    assert row["losses"] == pytest.approx(recorded["losses"]) and len(row["gaps"]) == 4


def test_a_backend_that_is_not_installed_is_a_set_up_error(compare):
    (row,) = compare(None, "--backends xla", status=2)
    assert row["status"] == "unavailable" and "--python xla=PATH" in row["error"]


@pytest.mark.parametrize(
    ("factory", "flags", "message"),
    [
        ("backwards", "", "returned (function, list, function, Linear)"),
        (None, "--backends cpu,tpu", "Unknown backend 'tpu'"),
        (None, "--backends ,", "must name some"),
        (None, "--python xla=python", "not among --backends"),
        (None, "--python python", "BACKEND=PATH"),
        (None, "--steps 0", "1 or more"),
        (None, "--tolerance nan", "from 0 up"),
        (None, "--report missing/page.html", "cannot be written"),
        (None, "--backends cpu --against missing", "no whole record"),
        (None, "--backends cpu --record /", "is in use"),
    ],
)
def test_bad_input_exits_2(compare, factory, flags, message):
    assert message in compare(factory, flags, status=2)


def test_a_long_plot_keeps_its_width_and_its_worst_step():
    gaps = [1e-6] * 1000
    gaps[501] = math.inf
    lines = plot({"xla": gaps}).plain.splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[0].split() == ["more", "┤", "●"]
