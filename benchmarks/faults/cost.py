"""The time and memory of locating a fault in the first step, beside those of a training step.

Each of a comparison's runs is timed from when its factory has returned. Memory is the peak sum of
the proportional set sizes of a command's processes, so this needs Linux.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import samestep as ss
from benchmarks.faults import jobs, judging
from samestep.compat_tests.comparing.comparison import compare
from samestep.compat_tests.comparing.runs import ComparisonOptions
from samestep.compat_tests.comparing.workers import Workers
from samestep.compat_tests.workloads.job import Job

FAULT = "embedding_gradient"  # the last call of the backward pass, so that all others are judged


def timed() -> Any:
    parts = getattr(jobs, os.environ["COST_JOB"])()
    Path(os.environ["COST_CLOCK"]).write_text(str(time.monotonic()))
    return parts


def train() -> None:
    model, make_optimizer, batches, loss = timed()
    job, times = Job(ss.get_backend("cpu"), model, make_optimizer, loss), []
    for _ in range(4):
        start = time.monotonic()
        job.step(batches[0])
        times.append(time.monotonic() - start)
    print(statistics.median(times[1:]))


def locate() -> None:
    run, times = Workers.run, []

    def timed_run(*args: Any) -> Any:
        record = run(*args)
        times.append(time.monotonic() - float(Path(os.environ["COST_CLOCK"]).read_text()))
        return record

    Workers.run = timed_run  # type: ignore[method-assign]
    options = ComparisonOptions(f"{__name__}:timed", ["cpu", FAULT], steps=1, timeout=600)
    culprit = compare(options, lambda purpose, steps: lambda: None)[1].culprit
    assert culprit and "embedding" in str(culprit.operation), culprit
    print("runs:", *(f"{seconds:.1f}" for seconds in times), file=sys.stderr)
    print(sum(times))


def _memory(pid: int) -> int:
    with contextlib.suppress(OSError, IndexError):
        own = Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return int(own) + sum(_memory(int(child)) for child in children)
    return 0


def measured(function: str, job: str) -> tuple[float, int]:
    """The seconds that a function of this module prints, and the peak kilobytes."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | judging.install(Path(folder))
        env |= {"COST_JOB": job, "COST_CLOCK": f"{folder}/clock"}
        command = [sys.executable, "-c", f"import {__name__} as cost; cost.{function}()"]
        process, peak = subprocess.Popen(command, env=env, stdout=subprocess.PIPE), 0
        while process.poll() is None:
            peak = max(peak, _memory(process.pid))
            time.sleep(0.2)
        return float(process.communicate()[0]), peak


def main(names: list[str]) -> list[bool]:
    (step, memory), (search, peak) = (measured(name, "gpt2") for name in ("train", "locate"))
    print(f"A step takes {step:.1f} s and {memory / 2**20:.1f} GiB.")
    print(
        f"Locating takes {search / step:.1f} times that (target 20), and {peak / memory:.1f} (3)."
    )
    growth = measured("locate", "deep_gpt2")[0] / measured("locate", "shallow_gpt2")[0]
    print(f"Ten times the layers take {growth:.1f} times as long (target about 10).")
    return [search < 20 * step, peak < 3 * memory, growth < 12]
