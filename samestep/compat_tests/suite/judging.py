"""The comparisons that several checks share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from samestep.compat_tests.runner.ranks import Ranks
from samestep.compat_tests.trials.observing import Notes, follow_own_rule, observe
from samestep.compat_tests.trials.trial import Trial

_expected = lru_cache(maxsize=2)(Trial.expected)  # a test for each dtype asks for it


def assert_agrees(found: Tensor, expected: Tensor, dtype: torch.dtype, what: str) -> None:
    """The standard for a result in `dtype` against float64. Half precision works in float32."""
    rtol, atol = (1e-10, 1e-11) if dtype == torch.float64 else (1e-5, 1e-6)
    gap = (found.double() - expected).abs()
    assert (gap <= atol + rtol * expected.abs()).all(), f"{what} is off by {gap.max():.2g}"


def assert_identical(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], what: str
) -> None:
    """The same names, dtypes and values."""
    assert found.keys() == expected.keys(), f"{what}: {sorted(found.keys() ^ expected.keys())}"
    for name, tensor in found.items():
        right = expected[name]
        if tensor.dtype != right.dtype or not torch.equal(tensor, right):  # far quicker to ask
            explain = f"{what}: {name}\n{{}}".format
            torch.testing.assert_close(tensor, right, rtol=0, atol=0, equal_nan=True, msg=explain)


def assert_replicas_equal(everyone: Sequence[Notes]) -> None:
    """All ranks had the same weights after every step, to the bit."""
    first, *others = everyone
    for rank, notes in enumerate(others, start=1):
        for number, (ours, theirs) in enumerate(zip(notes.steps, first.steps, strict=True), 1):
            what = f"After step {number}, rank {rank} differs from rank 0"
            assert_identical(ours.weights, theirs.weights, what)
            assert_identical(ours.remainders, theirs.remainders, what)


def assert_follows_reference(ranks: Ranks, trial: Trial, dtype: torch.dtype) -> None:
    """Every rank's weights of `dtype` agree with the reference after every step."""
    everyone = ranks.once(observe, trial)
    if trial.subject.reference is None:
        expected = ranks.once(follow_own_rule, trial)[0]
    else:
        expected = _expected(trial)
    names = [name for name, param in trial.parameters.items() if param.dtype == dtype]
    for rank, notes in enumerate(everyone):
        for number, (step, right) in enumerate(zip(notes.steps, expected, strict=True), start=1):
            for name in names:
                what = f"After step {number} on rank {rank}, {trial.describe(name)},"
                assert_agrees(step.exact(name), right[name], dtype, what)
                # A remainder must not stand in for an update that the weight never got.
                spacing = torch.finfo(dtype).eps * (right[name].abs() + torch.finfo(dtype).tiny)
                remainder = (step.exact(name) - step.weights[name].double()).abs()
                assert (remainder <= spacing).all(), f"{what} keeps its update in its remainder"
