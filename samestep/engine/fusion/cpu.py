"""Runs a kernel's phases on a CPU's threads."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence

import numpy as np
import torch

from samestep.engine.fusion import native
from samestep.engine.fusion.source import Code

_IN_CACHE = 1 << 18  # entries of each operand


class CpuLauncher:
    """Compiles `code`, or raises a `SetupError`."""

    def __init__(self, code: Code, device: torch.device) -> None:
        self._run = native.build(code.whole("cpu.c", rows=1 << 32)).run
        address, number = ctypes.c_void_p, ctypes.c_int
        self._run.argtypes = address, address, number, ctypes.c_int64, number
        self._run.restype = None

    def __call__(self, head: Sequence[int], rows: np.ndarray, phases: Sequence[int]) -> None:
        job = np.concatenate([[len(rows), *head], rows.ravel()])
        batch = _IN_CACHE if sum(phase % 2 == 0 for phase in phases) > 1 else sys.maxsize
        listed = (ctypes.c_int * len(phases))(*phases)
        self._run(job.ctypes.data, listed, len(phases), batch, native.threads())
