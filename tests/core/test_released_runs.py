"""Checkpoints, data positions and pickled models of a release open whole, and their runs go on."""

import pickle

import pytest
import torch
from torch import nn

import samestep as ss
from tests.core import released_runs
from tests.core.released_optimizers import DATA
from tests.core.released_runs import folders, new_model, runs_on
from tests.support import assert_agree, assert_identical


@pytest.mark.parametrize("run", runs_on(1))
@pytest.mark.parametrize("check", [released_runs.check_checkpoint, released_runs.check_position])
def test_a_run_goes_on(check, run):
    for folder in folders("cpu", 1, run):
        check(ss.get_backend("cpu"), folder, run)


@pytest.mark.parametrize("run", ["later-pass", "iterable", "portable", "sharded-port"])
def test_a_run_of_two_ranks_goes_on_on_one(run):
    for folder in folders("cpu", 2, run):
        released_runs.check_checkpoint_on_other_ranks(ss.get_backend("cpu"), folder, run)


@pytest.mark.parametrize("name", ["cpu", "strict"])
def test_a_pickled_model_goes_on_alone_and_with_its_run(name):
    for folder in folders(name, 1):
        released_runs.check_pickled_model(ss.get_backend(name), folder)
        released_runs.check_pickled_run(ss.get_backend(name), folder)


def test_a_model_pickled_on_two_ranks_predicts_in_one_process():
    inputs = torch.linspace(-1, 1, 12).view(4, 3)
    for folder in folders("cpu", 2):
        stored = pickle.loads((folder / "rank-1.pkl").read_bytes())["pickles"]
        plain = new_model(nn.BatchNorm1d(4))
        plain.load_state_dict(stored["then"]["weights"])
        assert_agree(pickle.loads(stored["model"]).eval()(inputs), plain.eval()(inputs))


@pytest.mark.parametrize("file", sorted(DATA.glob("converted-*.pt")), ids=lambda file: file.stem)
def test_a_file_converted_for_torch_opens(file):
    weights = torch.load(file, weights_only=False)["model"]
    assert_identical(dict(weights), dict(new_model(nn.Identity()).state_dict()))
