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
from benchmarks import cases, shapes


def _printed_by(script: str, **environment: str) -> float:
    command = [sys.executable, "-c", script]
    return float(subprocess.check_output(command, env=os.environ | environment).split()[-1])


def _in_new_process(function: str, *arguments: object, **environment: str) -> float:
    script = f"import {__name__} as module; print(module.{function}(*{arguments!r}))"
    return _printed_by(script, **environment)


def peak_memory(backend: str, case: str) -> float:
    """The most that three steps use above weights, gradients and state, over the weights' size."""
    # Large blocks then go back to the system when freed, so that reuse hides nothing.
    return _in_new_process("_peak_memory", backend, case, MALLOC_MMAP_THRESHOLD_="65536")


def _peak_memory(backend: str, name: str) -> float:
    device, case = ss.get_backend(backend).device, cases.BY_NAME[name]
    case.ours.on(case.model, device).step()  # loads the tracer, which does not grow with the model
    optimizer = case.ours.on(case.model, device)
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


def first_step(backend: str) -> tuple[float, float]:
    """The seconds to build AdamW and step with an empty cache, and those to import torch."""
    importing = (
        "import time; start = time.perf_counter(); import torch, torch._dynamo; "
        "print(time.perf_counter() - start)"
    )
    with tempfile.TemporaryDirectory() as cache:
        ours = _in_new_process("_first_step", backend, XDG_CACHE_HOME=cache)
    return ours, _printed_by(importing)


def _first_step(backend: str) -> float:
    """This includes importing `torch._dynamo`, as building any torch optimizer does."""
    params = shapes.make_parameters(shapes.resnet50(), ss.get_backend(backend).device)
    start = time.perf_counter()
    ss.AdamW(params, fused=True).step()
    return time.perf_counter() - start
