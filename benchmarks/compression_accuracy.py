"""Held-out accuracy on the digits against bytes sent, on two ranks and over three seeds."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

import samestep as ss
from benchmarks.sizes import sized
from samestep.compat_tests.workloads.training import Settings, train

OPTIMIZERS = ["sgd", "signsgd-vote", "dgcsgd", "sparsifiedsgd"]
STEPS = sized([15, 40, 100, 300], [2])
Curves = dict[str, list[tuple[int, list[float]]]]


def measure(backend: ss.Backend) -> Curves:
    curves: Curves = {name: [] for name in OPTIMIZERS}
    for name, curve in curves.items():
        for steps in STEPS:
            reports = [train(backend, Settings(name, steps, seed)) for seed in range(3)]
            curve.append((reports[0].bytes_sent, [100 * report.accuracy for report in reports]))
    return curves


def chart(curves: Curves, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name, curve in curves.items():
        sent, seeds = zip(*curve, strict=True)
        axes.plot(sent, [*map(statistics.mean, seeds)], marker="o", label=name)
        axes.fill_between(sent, [*map(min, seeds)], [*map(max, seeds)], alpha=0.2)
    axes.set(xscale="log", xlabel="bytes sent by each rank", ylabel="held-out accuracy (%)")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="draw the curves here")
    args = parser.parse_args()
    curves = ss.launch(measure, "cpu", ranks=2)[0]
    for name, curve in curves.items():
        sent, accuracies = curve[-1]
        each = ", ".join(f"{accuracy:.1f}" for accuracy in accuracies)
        print(f"{name:14} {statistics.mean(accuracies):.2f}% ({each}) after {sent:,} bytes")
    if args.chart:
        chart(curves, args.chart)


if __name__ == "__main__":
    main()
