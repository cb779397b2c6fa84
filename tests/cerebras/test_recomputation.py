"""`torch.utils.checkpoint` in the vendor's CPU mode and through its tracer."""

import re
from pathlib import Path

import pytest

from tests import recomputation

pytestmark = pytest.mark.parametrize("reentrant", [False, True])


def test_the_cpu_mode_recomputes_as_torch_does(cpu_mode, reentrant):
    cpu_mode.run(recomputation.check_against_torch, reentrant)


def lowered(backend, reentrant):
    model = recomputation.train(backend, recomputation.Checkpointed(reentrant, dropout=0.5))
    lowering = backend.lowering
    draws = re.findall(r"cirh\.\w*(?:Random|Dropout)\w*", Path(lowering.path).read_text())
    return model.calls, draws, lowering.frozen, "model.block.1.running_var" in lowering.carried


def test_the_tracer_recomputes_with_one_draw(tracer, reentrant):
    ((calls, draws, frozen, is_carried),) = tracer.run(lowered, reentrant)
    assert (calls, len(draws), frozen, is_carried) == (2, 1, 0, True), draws
