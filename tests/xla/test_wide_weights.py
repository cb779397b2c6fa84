"""A fault of XLA's CPU runtime that only layers of a real model's size meet."""

import sys

import pytest
import torch
import torch.nn.functional as F

import samestep as ss
from samestep.processes.pool import RankPool
from tests.support import run


def fit_a_square_weight(backend):
    torch.manual_seed(0)
    model = backend.prepare(torch.nn.ParameterList([torch.randn(768, 768) / 50]))
    optimizer = ss.SGD(model.parameters(), lr=0.1, backend=backend)
    losses = []
    for x, y in backend.batches([(torch.randn(64, 768), torch.arange(64))], steps=3):
        loss = F.cross_entropy(x @ model[0], y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_a_wide_matmul_sees_each_steps_weights():
    """At GPT-2's width, XLA's default kernels for the CPU keep the first step's."""
    with RankPool("xla", 1) as fresh_runtime:
        (losses,) = fresh_runtime.run(fit_a_square_weight)
    assert losses == pytest.approx(fit_a_square_weight(ss.get_backend("cpu")), abs=1e-5, rel=0)


LATE = """
import torch, torch_xla, samestep as ss
torch_xla.device()
try:
    ss.get_backend("xla").prepare(torch.nn.Linear(1, 1))
except ss.SetupError as error:
    print(error)
"""


def test_no_model_is_prepared_on_a_runtime_that_started_with_those_kernels():
    assert "use_xnnpack=false" in run(sys.executable, "-c", LATE, env={"XLA_FLAGS": ""}).stdout
