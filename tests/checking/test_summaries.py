"""A summary keeps the distance between two tensors."""

import math

import pytest
import torch

from samestep.compat_tests.comparing.summaries import distance, summarize

CHANGES = {
    "noise": lambda x: x + 1e-6 * torch.randn_like(x),
    "one element": lambda x: x.index_put((torch.tensor([-1]), torch.tensor([-1])), x[0, 0]),
    "one column": lambda x: x.index_add(1, torch.tensor([1]), torch.ones(len(x), 1)),
    "a shift of all": lambda x: x + 0.5,
    "two rows swapped": lambda x: x[[1, 0, *range(2, len(x))]],
    "a transposition": lambda x: x.T.reshape(x.shape),
}


def apart(ours, theirs):
    return distance(*(summarize(torch.as_tensor(x), "weight") for x in (ours, theirs)))


@pytest.mark.parametrize("shape", [(3, 5), (64, 128), (700, 768)])
@pytest.mark.parametrize("change", CHANGES)
def test_it_is_close(change, shape):
    torch.manual_seed(0)
    changed = CHANGES[change](x := torch.randn(shape))
    assert 0.7 < apart(changed, x) / (changed.double() - x).norm() < 1.4


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 3.0], 2),
        ([math.nan, 0], [0, math.nan], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([math.nan], [0.0], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([True, False], [True, True], 1),
        ([], [], 0),
    ],
)
def test_it_hides_no_nan(ours, theirs, expected):
    assert apart(ours, theirs) == expected
