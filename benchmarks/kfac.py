"""The cost of a training step with K-FAC, against a plain SGD step: `python -m benchmarks.kfac`.

Factors are updated every step and decomposed every 10, so each sample is 10 steps.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss
from benchmarks.sizes import sized
from benchmarks.timing import race

PERIOD = sized(10, 1)
TARGET = 2.5


def make_steps(with_kfac: bool) -> Callable[[], None]:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, 10)),
    )
    images, labels = torch.randn(64, 3, 32, 32), torch.randint(10, (64,))
    sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    kfac = ss.KFAC(model, lr=0.01, inv_update_freq=PERIOD) if with_kfac else None

    def steps() -> None:
        for _ in range(PERIOD):
            sgd.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            if kfac is not None:
                kfac.step()
            sgd.step()

    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5)
    args = parser.parse_args()
    seconds = race({"sgd": make_steps(False), "kfac": make_steps(True)}, args.samples)
    sgd, kfac = (seconds[name] * 1000 / PERIOD for name in ("sgd", "kfac"))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)")
    print(f"SGD {sgd:.1f} ms, K-FAC {kfac:.1f} ms: {kfac / sgd:.2f} times (target: {TARGET})")


if __name__ == "__main__":
    main()
