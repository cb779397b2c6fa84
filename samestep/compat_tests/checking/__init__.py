"""`samestep.check`: judges whether any torch optimizer will port."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from samestep.compat_tests.checking.report import CheckReport
from samestep.quirks.findings import VENDORS

__all__ = ["CheckReport", "check"]


def check(
    optimizer: Callable[..., Any] | str,
    /,
    *,
    backend: str = "strict",
    vendors: Sequence[str] = VENDORS,
    **arguments: Any,
) -> CheckReport:
    """Train a small net for a few steps in this process, and report all that would not port.

        report = samestep.check(MyOptimizer, lr=0.1)
        assert report, report

    Args:
        optimizer: a class, a function from parameters to an optimizer, or the name of
            either, as "file.py:Name" or "module:Name".
        backend: the judge: "strict", "xla" or "cerebras:validate".
        vendors: whose rules `strict` applies, of "xla" and "cerebras".
        arguments: for the optimizer.

    Raises:
        ValueError: it cannot be found or built, is not an optimizer, or fails on a plain CPU.
        SetupError: the backend cannot be used here.
    """
    from samestep.compat_tests.checking.optimizers import check_optimizer  # keeps the import light

    return check_optimizer(optimizer, arguments, backend, vendors)
