"""Trains one model on several backends, each in a process of its own, to see where they part."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence

from samestep._errors import SetupError
from samestep.compat_tests.comparing.outcomes import BackendOutcome
from samestep.compat_tests.comparing.runs import Request, run_backend
from samestep.processes import child

__all__ = ["BackendOutcome", "compare"]


def compare(
    factory: str | None,
    backends: Sequence[str],
    pythons: Mapping[str, str],
    steps: int,
    tolerance: float,
    timeout: float,
) -> Iterator[BackendOutcome]:
    """Each backend's outcome, as it comes. The first that gives numbers is the reference.

    Args:
        factory: "file.py:name" or "module:name". None means the digits.
        pythons: interpreters, by the name of a backend or of its vendor.
    """
    with tempfile.TemporaryDirectory(prefix="samestep-compare-") as folder:
        has_reference = False
        for name in backends:
            python = pythons.get(name) or pythons.get(name.partition(":")[0])
            request = Request(factory, name, steps, tolerance, folder, has_reference)
            try:
                outcome = child.call(child.interpreter(python), timeout, run_backend, request)
            except child.Lost as error:
                outcome = BackendOutcome(name, "failed", error=str(error))
            except SetupError as error:
                hint = "" if python else f" To use another environment, pass --python {name}=PATH."
                outcome = BackendOutcome(name, "unavailable", error=f"{error}{hint}")
            has_reference |= outcome.is_reference
            yield outcome
