"""Weights after every step agree with a float64 reference, over options and dtypes."""

import pytest
import torch

from samestep.compat_tests.suite.judging import assert_follows_reference


@pytest.mark.needs("numbers")
@pytest.mark.usefixtures("comparable")
@pytest.mark.parametrize(
    "dtype",
    ["float32", "bfloat16", "float16", pytest.param("float64", marks=pytest.mark.needs("float64"))],
)
def test_weights(ranks, trial, dtype):
    assert_follows_reference(ranks, trial, getattr(torch, dtype))
