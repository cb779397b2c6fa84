"""The CPU's training curves, which every other backend must follow."""

import functools
import re
import sys

import pytest

import samestep as ss
from samestep.compat_tests.workloads.training import Settings, train
from tests.support import ROOT, run

EXAMPLE = ROOT / "examples" / "train.py"


def cpu_report(settings):
    return train(ss.get_backend("cpu"), settings)


def assert_follows_the_cpu(report_for):
    for optimizer in ("sgd", "adamw", "lars"):
        settings = Settings(optimizer, steps=20)
        expected = cpu_report(settings).losses
        assert report_for(settings).losses == pytest.approx(expected, abs=1e-4, rel=0), optimizer


def example_losses(backend, launcher=(sys.executable,), **how):
    """What examples/train.py prints, run unchanged."""
    done = run(*launcher, EXAMPLE, "--backend", backend, "--steps", 12, **how)
    assert f"{backend} on " in done.stdout
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


@functools.cache
def example_losses_on_the_cpu():
    return example_losses("cpu")


def assert_example_follows_the_cpu(backend, launcher=(sys.executable,), **how):
    expected = example_losses_on_the_cpu()
    assert len(expected) == 12 and expected[-1] < expected[0] / 2
    assert example_losses(backend, launcher, **how) == pytest.approx(expected, abs=1e-4, rel=0)
