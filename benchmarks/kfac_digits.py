"""K-FAC against an equally tuned SGD on the digits: `python -m benchmarks.kfac_digits`.

Each gets twelve trials on one seed, and its best runs on three others. The loss is that of
the whole training set, and the clock stops while it is computed.
"""

from __future__ import annotations

import argparse
import itertools
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F

import samestep as ss
from benchmarks.sizes import sized
from samestep.compat_tests.workloads import digits

STEPS, EVERY, TUNING_SEED, SEEDS = sized(200, 10), 10, 3, sized((0, 1, 2), (0,))
LRS = sized((0.03, 0.1, 0.3, 1), (0.1,))
TRIALS: dict[str, list[dict[str, float]]] = {
    "SGD": [{"lr": lr, "momentum": m} for lr in LRS for m in (0.8, 0.9, 0.97)],
    "K-FAC": [{"lr": lr, "damping": d} for lr in LRS for d in (0.003, 0.03, 0.3)],
}


class Curve(NamedTuple):
    seconds: list[float]
    losses: list[float]
    accuracy: float


def train(seed: int, lr: float, momentum: float = 0.9, damping: float | None = None) -> Curve:
    (images, labels), (held_out, answers) = digits.load()
    model = digits.make_net(seed)
    optimizers: list[Any] = [torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)]
    if damping is not None:
        optimizers.insert(0, ss.KFAC(model, lr=lr, damping=damping, inv_update_freq=10))
    schedule = ss.schedules.warmup(ss.schedules.cosine(lr, STEPS), 20)
    lrs = schedule(torch.arange(STEPS, dtype=torch.float64)).tolist()
    steps = zip(lrs, digits.training_batches(seed), strict=False)
    seconds, losses = [0.0], []
    while True:
        with torch.no_grad():
            losses.append(F.cross_entropy(model(images), labels).item())
        if len(losses) > STEPS // EVERY:
            accuracy = (model(held_out).argmax(dim=1) == answers).float().mean().item()
            return Curve(seconds, losses, accuracy)
        start = time.process_time()
        for step_lr, (x, y) in itertools.islice(steps, EVERY):
            F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = step_lr
                optimizer.step()
            model.zero_grad()
        seconds.append(seconds[-1] + time.process_time() - start)


def tune(name: str) -> dict[str, float]:
    losses = [train(TUNING_SEED, **trial).losses[-1] for trial in TRIALS[name]]
    for trial, loss in zip(TRIALS[name], losses, strict=True):
        print(f"{name} {trial}: {loss:.2g}", flush=True)
    return TRIALS[name][np.argmin(np.nan_to_num(losses, nan=math.inf))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=Path("docs/images/kfac-digits.png"))
    args = parser.parse_args()
    torch.set_num_threads(1)  # so that processor time is what a clock would show on an idle core
    figure, (by_step, by_time) = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="tight")
    for name, color in zip(TRIALS, ("tab:gray", "tab:blue"), strict=True):
        best = tune(name)
        curves = [train(seed, **best) for seed in SEEDS]
        for index, curve in enumerate(curves):
            style = {"color": color, "linewidth": 1.2, "label": None if index else name}
            by_step.semilogy(range(0, STEPS + 1, EVERY), curve.losses, **style)
            by_time.semilogy(curve.seconds, curve.losses, **style)
            reached = next((i for i, loss in enumerate(curve.losses) if loss < 0.01), None)
            when = "never" if reached is None else f"by step {reached * EVERY}"
            when += "" if reached is None else f" and {curve.seconds[reached]:.2f} s"
            print(
                f"{name} {best}, seed {SEEDS[index]}: below 0.01 {when}, last loss "
                f"{curve.losses[-1]:.2g} at {curve.seconds[-1]:.2f} s, {curve.accuracy:.1%} right"
            )
    by_step.set(xlabel="steps", ylabel="training loss")
    by_time.set(xlabel="seconds on one core")
    by_time.legend(frameon=False)
    figure.savefig(args.chart, dpi=100)


if __name__ == "__main__":
    main()
