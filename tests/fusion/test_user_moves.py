"""The sequences of tests/core/test_user_moves.py, through compiled kernels."""

import pytest

from tests.core.test_user_moves import SEQUENCES
from tests.user_moves import play

# Each choice of flags and zeros is a kernel to compile, so these are fewer.
OPTIONS = {
    "SGD": {"momentum": [0.9, 0.5], "weight_decay": [0.1, 0.2]},
    "AdamW": {"betas": [(0.8, 0.9), (0.5, 0.99)], "eps": [1e-3, 0.1]},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_it_takes_torchs_steps_whatever_the_user_does(name, tmp_path):
    steps = sum(play(name, seed, tmp_path, True, OPTIONS[name]) for seed in range(SEQUENCES))
    assert steps > 4 * SEQUENCES, "torch gave up on too many sequences"
