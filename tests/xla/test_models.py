"""Mends and stock models on real XLA."""

import copy
import pickle

import pytest
import torch
from torch import nn

import samestep as ss
from benchmarks.models import OK, verdict
from samestep.quirks.findings import XLA
from tests.mend_cases import names_for, run_cases

NAMES = names_for(XLA)


@pytest.fixture
def xla():
    return ss.get_backend("xla")


def fallbacks(xla):
    return {name: n for name, n in xla.inspector.graph_counts().items() if "aten::" in name}


def test_every_mend_gives_the_results_of_plain_torch_on_the_device(xla):
    before = fallbacks(xla)
    assert run_cases(xla, NAMES) == set(NAMES)
    assert fallbacks(xla) == before


@pytest.mark.parametrize("family", ["llama:checkpointed", "resnet", "mixtral"])
def test_a_stock_model_trains(xla, family):
    assert verdict(xla, family) == OK


def running_variance_in_an_ordinary_loop(backend):
    plain = nn.Sequential(nn.Identity(), nn.BatchNorm1d(3))
    model = backend.prepare(copy.deepcopy(plain))
    twin = copy.deepcopy(model)
    for x in torch.randn(3, 4, 3):
        plain(x)
        model(x.to(backend.device))
        twin[1](x.to(backend.device))  # a part of a copy, by itself
        backend.barrier()  # where replicas that are threads change turns
    for ours in (model, twin):
        torch.testing.assert_close(backend.to_host(ours[1].running_var), plain[1].running_var)
    assert not torch.compiler.is_compiling()


def test_the_running_variance_is_right_without_a_step(xla, pool):
    running_variance_in_an_ordinary_loop(xla)
    pool.run(running_variance_in_an_ordinary_loop)


def test_a_prepared_model_can_be_pickled_and_a_failed_call_leaves_nothing_on(xla):
    model = pickle.loads(pickle.dumps(xla.prepare(nn.Linear(2, 2))))
    with pytest.raises(TypeError):
        model()
    assert not torch.compiler.is_compiling()
