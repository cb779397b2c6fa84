"""Seeded sequences of edits, saves and copies. `SEQUENCES=400` plays so many an optimizer."""

import os

import pytest

from tests.user_moves import OPTIONS, play

SEQUENCES = int(os.environ.get("SEQUENCES", 12))


@pytest.mark.parametrize("name", OPTIONS)
def test_it_takes_torchs_steps_whatever_the_user_does(name, tmp_path):
    steps = sum(play(name, seed, tmp_path, fused=False) for seed in range(SEQUENCES))
    assert steps > 4 * SEQUENCES, "torch gave up on too many sequences"
