"""Times contenders in turn, so that a machine's moods touch them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from benchmarks.sizes import sized
from samestep.utils import devices
from samestep.utils.devices import RECORDING


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each contender's median seconds, after two calls to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2 + sized(rounds, 1)):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            _await_the_device()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[2:]) for name, seconds in times.items()}


def _await_the_device() -> None:
    """Without this, only the launches would be timed."""
    if torch.cuda.is_initialized():  # torch 2.4 has no torch.accelerator
        torch.cuda.synchronize()
    elif devices.accelerator_type() not in (None, *RECORDING):
        torch.accelerator.synchronize()
