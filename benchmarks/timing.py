"""Times contenders in turn, so that a machine's moods touch them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from benchmarks.sizes import sized


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each contender's median seconds, after two calls to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2 + sized(rounds, 1)):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[2:]) for name, seconds in times.items()}
