"""With BENCHMARK_SMOKE=1 every benchmark is tiny, and shows only that it still runs."""

from __future__ import annotations

import os
from typing import TypeVar

T = TypeVar("T")


def sized(real: T, smoke: T) -> T:
    """`real` for a measurement, and `smoke` for a smoke test."""
    return smoke if os.environ.get("BENCHMARK_SMOKE") else real
