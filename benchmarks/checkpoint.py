"""`save` and `load` against torch's, on GPT-2 small's shapes with AdamW: 1.5 GB.

    python -m benchmarks.checkpoint [--folder DIR] [--rounds N]

Targets: at most 1.25 times torch's time, and a quarter of the checkpoint in extra memory.
Both saves replace an earlier one and end in fsync. Both loads read from the page cache, but
torch's only makes tensors, where ours also checks every byte and fills the model.
Memory is the peak rise in resident pages that map no file, which only Linux reports.

Ten times the parameter groups may cost at most 15 times as much to save and to load.
"""

from __future__ import annotations

import argparse
import gc
import os
import re
import statistics
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import samestep as ss
from benchmarks.shapes import gpt2_small
from benchmarks.sizes import sized


def anonymous_bytes() -> int:
    found = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def measure(work: Callable[[], object]) -> tuple[float, int]:
    """Seconds, and the peak of extra memory."""
    samples, done = [anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(anonymous_bytes())

    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    del result
    return seconds, max(samples) - samples[0]


def compare(folder: Path, rounds: int) -> None:
    model = nn.ParameterList(torch.randn(shape) for shape in gpt2_small())
    optimizer = ss.AdamW(model.parameters())
    for param, state in optimizer.state.items():
        state["exp_avg"].copy_(param.detach())
        state["exp_avg_sq"].copy_(param.detach()).square_()
    ours, theirs = folder / "ours", folder / "theirs.pt"

    def torch_save() -> None:
        with theirs.open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    jobs: dict[str, Callable[[], object]] = {
        "torch.save": torch_save,
        "ss.save": lambda: ss.save(ours, model, optimizer),
        "torch.load": lambda: torch.load(theirs, weights_only=True),
        "ss.load": lambda: ss.load(ours, model, optimizer),
    }
    runs = [{name: measure(job) for name, job in jobs.items()} for _ in range(rounds)]
    seconds = {name: statistics.median(run[name][0] for run in runs) for name in jobs}
    size = sum(file.stat().st_size for file in ours.iterdir())
    print(f"{size / 1e9:.2f} GB, {os.cpu_count()} cores, medians of {rounds} interleaved rounds")
    for name in jobs:
        ratio = seconds[name] / seconds[name.replace("ss.", "torch.")]
        memory = max(run[name][1] for run in runs)
        print(
            f"{name:10}  {seconds[name]:5.2f} s  {ratio:4.2f} x torch  "
            f"{memory / 1e6:6.0f} MB extra ({memory / size:.1%})"
        )


def seconds_for_groups(path: Path, groups: int, rounds: int) -> list[float]:
    """The least CPU time to save and to load so many named groups, in reverse order."""
    model = nn.ParameterList(torch.zeros(4) for _ in range(groups))
    named = list(model.named_parameters())
    saved = ss.AdamW([{"params": [it]} for it in named])
    other = nn.ParameterList(torch.zeros(4) for _ in range(groups))
    loaded = ss.AdamW([{"params": [it]} for it in list(other.named_parameters())[::-1]])
    jobs = (lambda: ss.save(path, model, saved), lambda: ss.load(path, other, loaded))
    return [min(timeit.repeat(job, gc.enable, time.process_time, rounds, 1)) for job in jobs]


def scale(folder: Path, rounds: int) -> None:
    sizes = sized((150, 1500), (2, 20))
    few, many = (seconds_for_groups(folder / "groups", groups, rounds) for groups in sizes)
    for name, small, large in zip(("ss.save", "ss.load"), few, many, strict=True):
        print(f"{name:10}  150 groups {small:.3f} s  1,500 {large:.3f} s  {large / small:.1f} x")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary one)")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        compare(Path(folder), args.rounds)
        scale(Path(folder), args.rounds)


if __name__ == "__main__":
    main()
