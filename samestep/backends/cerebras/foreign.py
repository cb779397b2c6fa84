"""Runs any torch optimizer under Cerebras's tracer, so that `samestep check` can judge it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cerebras.pytorch as cstorch

from samestep.backends.cerebras.proxy import OptimizerProxy
from samestep.backends.inspector import Lowering


def stepper(optimizer: Any) -> Callable[..., object]:
    """What to call in place of `optimizer.step`, under the tracer."""
    if isinstance(optimizer, cstorch.optim.Optimizer):
        return optimizer.step
    proxy = OptimizerProxy(optimizer)
    return lambda *args: proxy.step(lambda: optimizer.step(*args))


@contextlib.contextmanager
def leaving_no_debris() -> Iterator[None]:
    """Remove the file that a failed trace writes to the working folder."""
    debris = Path("ltc_unsupported.graph").resolve()
    was_there = debris.exists()
    try:
        yield
    finally:
        if not was_there:
            debris.unlink(missing_ok=True)


def computation(lowering: Lowering) -> list[str]:
    """The IR's operations, without the names and source lines that differ in every trace."""
    text = re.sub(r" loc\(.*|cs\.internal = \{[^}]*\}", "", lowering.path.read_text())
    return [line for line in text.splitlines() if line.lstrip().startswith("%")]
