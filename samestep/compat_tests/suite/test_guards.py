"""Accumulation, clipping, and skipping a step in which one rank overflowed."""

from dataclasses import replace

import pytest
import torch

from samestep.compat_tests.suite.judging import assert_follows_reference


@pytest.mark.needs("numbers")
@pytest.mark.usefixtures("comparable")
def test_weights(ranks, trial):
    assert_follows_reference(ranks, replace(trial, guarded=True), torch.float32)
