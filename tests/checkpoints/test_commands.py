"""`samestep inspect`, and `samestep train --save --resume`."""

import json
import shutil

import pytest
import torch

from samestep.cli import main
from tests.core.test_format_1 import FIXTURE


@pytest.fixture
def command(capfd):
    def command(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        output = capfd.readouterr().out
        return json.loads(output) if "--json" in arguments else " ".join(output.split())

    return command


def test_inspect_says_what_where_and_whether_intact(command):
    report = command("inspect", FIXTURE, "--json")
    assert (report["intact"], report["ranks"], report["written"]["backend"]) == (True, 2, "cpu")
    optimizer = report["parts"]["optimizer"]
    assert (optimizer["class"], optimizer["updates"], optimizer["pruned"]) == ("DGCSGD", 3, 5)
    text = command("inspect", FIXTURE)
    assert all(word in text for word in ("format 1", "2 ranks", "MultiStepLR", "velocity", "yes"))


def test_inspect_finds_damage_in_any_ranks_file(command, tmp_path):
    (file,) = shutil.copytree(FIXTURE, tmp_path / "[run]").glob("*rank1*")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    report = command("inspect", file.parent, "--json", status=1)
    assert report["intact"] is False
    assert file.name in report["problem"] and "velocity" in report["problem"]
    assert "has been altered" in command("inspect", file.parent, status=1)
    command("inspect", tmp_path / "absent", status=2)


def test_inspect_reads_a_torch_file_too(command, tmp_path):
    torch.save({"state_dict": {"weight": torch.ones(2, 3)}}, tmp_path / "a.pt")
    report = command("inspect", tmp_path / "a.pt", "--json")
    assert (report["format"], report["parts"]["model"]["bytes"]) == ("torch", 24)


@pytest.mark.parametrize("optimizer", ["dgcsgd", "kfac"])
def test_train_resumes_with_the_saved_settings(command, tmp_path, optimizer):
    def train(*flags):
        return command("train", "--backend", "cpu", "--json", *flags)

    settings = ["--optimizer", optimizer, "--seed", 4, "--batch-size", 32]
    losses = train(*settings, "--steps", 3, "--save", tmp_path)["losses"]
    for _ in range(2):
        losses += train("--steps", 2, "--resume", tmp_path, "--save", tmp_path)["losses"]
    assert losses == train(*settings, "--steps", 7)["losses"]


def test_train_refuses_bad_paths_before_it_starts(command, tmp_path):
    def error(*flags):
        return command("train", "--backend", "cpu", "--json", *flags, status=2)["error"]

    command("train", "--backend", "cpu", "--steps", 1, "--save", tmp_path / "run")
    assert "--optimizer sgd, not lars" in error("--resume", tmp_path / "run", "--optimizer", "lars")
    assert "does not exist" in error("--resume", tmp_path / "absent")
    assert "not saved by `samestep train`" in error("--resume", FIXTURE)
    assert "left alone" in error("--save", tmp_path, "--steps", 10**9)
