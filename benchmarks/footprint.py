"""What can be measured only in a new process: peak memory, and the first step."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import samestep as ss
from benchmarks import shapes


def in_new_process(function: str, *arguments: object, **environment: str) -> float:
    """Call one of this module's functions in another interpreter."""
    # Large blocks then go back to the system when freed, so that reuse hides nothing.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"} | environment
    script = f"import {__name__} as module; print(module.{function}(*{arguments!r}))"
    return float(subprocess.check_output([sys.executable, "-c", script], env=env).split()[-1])


def peak_memory(backend: str, name: str, fused: bool) -> float:
    """The most that three steps use above weights, gradients and state, over the weights' size."""
    device = ss.get_backend(backend).device

    def new_optimizer() -> torch.optim.Optimizer:
        params = shapes.make_parameters(shapes.resnet50(), device)
        return getattr(ss, name)(params, lr=1e-3, fused=fused)

    new_optimizer().step()  # loads the compiler, whose own memory does not grow with the model
    optimizer = new_optimizer()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        peak = torch.cuda.max_memory_allocated
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        peak = _resident_peak
    before = peak()
    for _ in range(3):
        optimizer.step()
    return (peak() - before) / sum(param.nbytes for param in optimizer.state)


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def first_step(backend: str) -> float:
    """The seconds that AdamW's first step takes on ResNet-50's shapes."""
    params = shapes.make_parameters(shapes.resnet50(), ss.get_backend(backend).device)
    optimizer, start = ss.AdamW(params, fused=True), time.perf_counter()
    optimizer.step()
    return time.perf_counter() - start


def first_steps(backend: str) -> list[float]:
    """`first_step` with an empty compiler cache, and then with what that left in it."""
    with tempfile.TemporaryDirectory() as cache:
        folders = {"TMPDIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        return [in_new_process("first_step", backend, **folders) for _ in range(2)]
