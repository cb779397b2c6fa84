"""Selecting a backend, and its runner on one rank."""

import argparse
import collections
import contextlib
import sys

import pytest
import torch

import samestep as ss
from tests.support import run

Pair = collections.namedtuple("Pair", "x y")


def test_importing_loads_no_vendor_and_changes_no_setting(cold):
    script = """
import os, sys, warnings, torch
def settings():
    return (dict(os.environ), list(warnings.filters), torch.get_rng_state().tolist(),
            torch.get_num_threads(), torch.get_default_dtype(), torch.nn.utils.clip_grad_norm_)
before = settings()
import samestep
assert settings() == before
assert not {"horovod", "torch_xla", "cerebras.pytorch", "pytest"} & set(sys.modules)
"""
    run(sys.executable, "-c", script)


def test_the_flag_then_the_environment_choose_the_backend(monkeypatch):
    parser = argparse.ArgumentParser()
    ss.add_arguments(parser)
    monkeypatch.setenv("SAMESTEP_BACKEND", "abacus")
    assert ss.get_backend(parser.parse_args(["--backend", "cpu"]).backend).name == "cpu"
    with pytest.raises(ValueError, match=r"'abacus'.*cpu, accelerator, cuda"):
        ss.get_backend(parser.parse_args([]).backend)


def test_ranks_from_the_wrong_launcher_are_refused(monkeypatch):
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    with pytest.raises(ss.SetupError, match="each one alone"):
        ss.get_backend("cpu")


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "soon"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="positive number of seconds"):
        ss.get_backend("cpu", timeout=timeout)


@pytest.mark.parametrize("source", [[1, 2, 3], lambda: [1, 2, 3], lambda: iter([1, 2, 3])])
def test_batches_start_over_until_the_steps_are_done(source):
    backend = ss.get_backend("cpu")
    assert list(backend.batches(source)) == [1, 2, 3]
    assert list(backend.batches(source, steps=7)) == [1, 2, 3, 1, 2, 3, 1]
    assert list(backend.batches(source, steps=0)) == []


def test_a_loader_that_runs_dry_is_an_error():
    with pytest.raises(ValueError, match="2 of 3 steps to go"):
        list(ss.get_backend("cpu").batches(iter([1]), steps=3))


def test_batches_keep_their_structure():
    (batch,) = ss.Backend("meta").batches(
        [{"pair": Pair(torch.ones(2), [torch.ones(2)]), "id": "a"}]
    )
    assert batch["pair"].x.is_meta and batch["pair"].y[0].is_meta and batch["id"] == "a"


def test_a_model_is_moved_inside_its_mends():
    events = []

    class Mending(ss.Backend):
        @contextlib.contextmanager
        def mend_model(self, model):
            events.append(model.weight.device.type)
            yield
            events.append(model.weight.device.type)

    Mending("meta").prepare(torch.nn.Linear(1, 1))
    assert events == ["cpu", "meta"]


def test_one_launched_rank_is_the_default_backend_while_it_runs():
    assert ss.launch(lambda backend: ss.get_backend().name, "strict") == ["strict"]
    assert ss.get_backend().name != "strict"


def test_an_optimizer_of_parameters_that_prepare_has_replaced_is_refused():
    model, other = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    early, unrelated = (torch.optim.SGD(module.parameters()) for module in (model, other))
    ss.Backend("meta").prepare(model)
    with pytest.raises(RuntimeError, match="SGD holds the old ones"):
        early.step()
    unrelated.step()
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(ValueError, match="takes only a model"):
        ss.Backend().prepare(other, unrelated)


def test_a_second_loop_over_the_same_batches_warns():
    batches = ss.Backend().batches([torch.ones(2)])
    assert len(list(batches)) == 1
    with pytest.warns(ss.SamestepWarning, match="anew for each epoch"):
        assert list(batches) == []


def test_a_portable_seed_without_a_marked_step_warns():
    backend = ss.Backend()
    backend.seed(0, portable=True)
    with pytest.warns(ss.SamestepWarning, match="marked @backend.step"):
        ss.SGD(torch.nn.Linear(1, 1).parameters(), backend=backend).step()


def test_misplaced_arguments_are_named():
    with pytest.raises(ss.CheckpointError, match="path comes first, and not the Linear"):
        ss.save(torch.nn.Linear(1, 1), "run")
    with pytest.raises(TypeError, match=r"backend\.tensor"):
        ss.Backend().all_reduce(3)
