"""Mixtures of experts on real XLA."""

from functools import partial

import pytest
import torch

import samestep as ss
from tests import experts
from tests.experts import Mixture, batches
from tests.ranks.bodies import on_ranks


@pytest.fixture
def xla():
    return ss.get_backend("xla")


def fallbacks(xla):
    return {name: n for name, n in xla.inspector.graph_counts().items() if "aten::" in name}


@pytest.mark.parametrize("name", ["busy experts", "poisoned", "groups"])
def test_every_routing_runs_the_same_graph_on_the_device(xla, name):
    before, compiled = fallbacks(xla), xla.inspector.graph_counts()["compilations"]
    experts.check(xla, name)
    assert fallbacks(xla) == before
    assert xla.inspector.graph_counts()["compilations"] - compiled <= 3  # with setting up


@pytest.mark.parametrize("name", ["mean in a turn"])
def test_what_padding_would_change_gets_the_true_rows(xla, name):
    experts.check(xla, name, steps=1)


def test_an_optimizer_of_torch_s_leaves_idle_experts_alone(xla):
    model, data = Mixture(experts.by_busy_experts), batches()[:2]
    expected = experts.in_plain_torch(model, data)
    model = experts.train(xla, model, data, partial(torch.optim.SGD, **experts.OPTIONS))
    experts.assert_same(xla, model, expected)


@on_ranks
def test_an_expert_is_idle_only_if_it_is_so_on_every_rank(backend):
    model, data = Mixture(experts.by_busy_experts), batches()
    expected = experts.in_plain_torch(model, data, passes=2)
    model = experts.train(backend, model, data[backend.rank :: 2], sharded=True)
    experts.assert_same(backend, model, expected)
