"""Ports on real XLA: the original's numbers, no compilation after step 2, and no host read."""

import pytest
import torch

import samestep as ss
from benchmarks import porting
from tests.porting import specimens


@pytest.mark.parametrize("kind", [torch.optim.RAdam, specimens.SharedNorm])
def test_one_graph(kind):
    ss.get_backend("xla")
    assert porting.verdict(kind, "xla") == porting.PASSED
