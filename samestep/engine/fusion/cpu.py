"""Runs a kernel's phases on a CPU's threads."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from samestep.engine.fusion import native
from samestep.engine.fusion.source import Code
from samestep.engine.fusion.survey import Job


class CpuLauncher:
    """Compiles `code`, or raises a `SetupError`."""

    def __init__(self, code: Code, device: torch.device) -> None:
        self._run = native.build(code.whole("cpu.c", rows=1 << 32)).run
        self._run.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int
        self._run.restype = None

    def __call__(self, job: Job, phases: Sequence[int]) -> None:
        bits = sum(1 << phase for phase in phases)
        self._run(job.words.buffer_info()[0], bits, native.threads())
