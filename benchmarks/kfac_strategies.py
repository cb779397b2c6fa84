"""Each K-FAC strategy's memory and traffic on 4 ranks: `python -m benchmarks.kfac_strategies`.

The model is 8 layers of Linear(256, 256). The gradients' own exchange is left out.
"""

from __future__ import annotations

import torch
from torch import nn

import samestep as ss
from benchmarks.sizes import sized

RANKS, LAYERS = 4, sized(8, 1)
STRATEGIES = {"comm-opt": 1.0, "hybrid-opt": 0.5, "mem-opt": 0.25}


def measure(backend: ss.Backend) -> dict[str, list[int]]:
    """Bytes held, then sent by a plain step, by one with factors, and by one with everything."""
    figures = {}
    for strategy, fraction in STRATEGIES.items():
        model = backend.prepare(nn.Sequential(*(nn.Linear(256, 256) for _ in range(LAYERS))))
        kfac = ss.KFAC(
            model,
            backend=backend,
            comm_method=strategy,
            grad_worker_fraction=fraction,
            factor_update_freq=2,
            inv_update_freq=4,
        )
        sent = []
        for _ in range(3):
            model.zero_grad()
            model(torch.randn(16, 256)).square().mean().backward()
            before = backend.bytes_sent
            kfac.step()
            sent.append(backend.bytes_sent - before)
        figures[strategy] = [kfac.report().bytes, sent[1], sent[2], sent[0]]
    return figures


def main() -> None:
    by_rank = ss.launch(measure, "cpu", RANKS)
    print("MB, on the busiest rank")
    print("| Strategy | Held | Sent in every step | With factors | With decompositions too |")
    for strategy in STRATEGIES:
        columns = zip(*(figures[strategy] for figures in by_rank), strict=True)
        print(f"| {strategy} |", " | ".join(f"{max(column) / 1e6:.2f}" for column in columns), "|")


if __name__ == "__main__":
    main()
