"""What ten times the parameter groups cost to add and to load: `python -m benchmarks.groups`."""

from __future__ import annotations

import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch

import samestep as ss
from benchmarks.sizes import sized

TARGET = 15


def named_groups(count: int) -> list[dict[str, object]]:
    return [{"params": [(f"w{n}", torch.nn.Parameter(torch.zeros(4)))]} for n in range(count)]


def adding(count: int) -> Callable[[], object]:
    first, *others = named_groups(count + 1)
    optimizer = ss.SGD([first], momentum=0.9)
    return lambda: list(map(optimizer.add_param_group, others))


def loading_a_state_dict(count: int) -> Callable[[], object]:
    saved = ss.AdamW(named_groups(count)[::-1]).state_dict()
    return partial(ss.AdamW(named_groups(count)).load_state_dict, saved)


def loading_a_checkpoint(count: int) -> Callable[[], object]:
    folder, optimizer = tempfile.TemporaryDirectory(), ss.AdamW(named_groups(count))
    ss.save(folder.name, optimizer=ss.AdamW(named_groups(count)[::-1]))
    return lambda: ss.load(folder.name, optimizer=optimizer)


def seconds(prepare: Callable[[int], Callable[[], object]], count: int) -> float:
    times = []
    for _ in range(5):
        work = prepare(count)
        gc.collect()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[2]


def main() -> None:
    for prepare, count in [(adding, 60), (loading_a_state_dict, 150), (loading_a_checkpoint, 150)]:
        count = sized(count, 2)
        few, many = seconds(prepare, count), seconds(prepare, 10 * count)
        print(
            f"{prepare.__name__.replace('_', ' ')}: {count} groups {few:.4f} s, {10 * count} "
            f"groups {many:.4f} s, {many / few:.1f} times (target {TARGET})"
        )


if __name__ == "__main__":
    main()
