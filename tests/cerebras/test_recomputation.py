"""`torch.utils.checkpoint` in the vendor's CPU mode and through its tracer."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests import recomputation

either_kind = pytest.mark.parametrize("reentrant", [False, True])


@either_kind
def test_the_cpu_mode_recomputes_as_torch_does(cpu_mode, reentrant):
    cpu_mode.run(recomputation.check_against_torch, reentrant)


def lowered(backend, reentrant):
    model = recomputation.train(backend, recomputation.Checkpointed(reentrant, dropout=0.5))
    lowering = backend.lowering
    draws = re.findall(r"cirh\.\w*(?:Random|Dropout)\w*", Path(lowering.path).read_text())
    return model.calls, draws, lowering.frozen, "model.block.1.running_var" in lowering.carried


@either_kind
def test_the_tracer_recomputes_with_one_draw(tracer, reentrant):
    ((calls, draws, frozen, is_carried),) = tracer.run(lowered, reentrant)
    assert (calls, len(draws), frozen, is_carried) == (2, 1, 0, True), draws


def drawn_and_drawn_again(backend):
    """The tracer computes nothing, so the wafer's way is tried on the CPU's tensors."""
    from samestep.backends.cerebras.mends import WaferRecomputation

    def draws(x):
        return (F.dropout(x) + torch.rand_like(x).mul_(2) + x.clone().normal_()).tolist()

    region, x = WaferRecomputation(draws), torch.ones(16)
    with region.computing():
        first = draws(x)
    return first, region.recompute(x), region.recompute(x), draws(x)


def test_a_wafer_s_recomputation_has_the_first_draws(cpu_mode):
    ((first, second, third, unrelated),) = cpu_mode.run(drawn_and_drawn_again)
    assert first == second == third != unrelated
