"""Kernels follow the eager rule over odd sizes, layouts and values. FUZZ_SEEDS asks for more."""

import os

import pytest
import torch

from tests.fusion.harness import OPTIMIZERS, awkward_run

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", 9)))
GUARDED = {"skip_nonfinite": True, "max_grad_norm": 5}


@pytest.mark.filterwarnings("error")  # so nothing falls back
@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("sgd", torch.float32, {}),
        ("sgd", torch.float16, GUARDED),
        ("adamw", torch.float32, GUARDED),
        ("adamw", torch.bfloat16, {}),
        ("lars", torch.float32, {}),
        ("lamb", torch.float64, GUARDED),
    ],
    ids=str,
)
def test_it_takes_the_eager_steps(name, dtype, options):
    for seed in SEEDS:
        ours, theirs = (
            awkward_run(OPTIMIZERS[name], seed, dtype, fused=on, **options) for on in (True, False)
        )
        close = (
            {"rtol": 1e-10, "atol": 1e-11} if dtype.itemsize == 8 else {"rtol": 1e-5, "atol": 1e-6}
        )
        torch.testing.assert_close(ours, theirs, equal_nan=True, **close)


def test_the_number_of_threads_changes_no_bit(set_threads):
    runs = []
    for threads in (1, 3):
        set_threads(threads)
        runs.append(awkward_run(OPTIMIZERS["lars"], 1, torch.float32, 20, fused=True))
    torch.testing.assert_close(*runs, rtol=0, atol=0, equal_nan=True)
