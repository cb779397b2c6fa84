"""Runs the scripts in examples/porting."""

import functools
import re
import sys
from statistics import fmean

import pytest

from tests.support import ROOT, run

FOLDER = ROOT / "examples" / "porting"


def epoch_losses(script, launcher=(sys.executable,), ranks=1, **env):
    """The mean over ranks of each epoch's loss."""
    printed = run(*launcher, FOLDER / script, env=env).stdout
    epochs = [re.findall(rf"epoch {epoch}: loss ([\d.]+)", printed) for epoch in range(4)]
    assert all(len(set(losses)) == ranks for losses in epochs), "each rank has rows of its own"
    return [fmean(map(float, losses)) for losses in epochs]


@functools.cache
def plain_losses():
    losses = epoch_losses("plain.py")
    assert losses[-1] < losses[0] / 2
    return losses


def assert_port_follows_the_plain_script(backend, launcher=(sys.executable,), ranks=1, **env):
    losses = epoch_losses("ported.py", launcher, ranks, SAMESTEP_BACKEND=backend, **env)
    assert losses == pytest.approx(plain_losses(), abs=1e-5, rel=0)
