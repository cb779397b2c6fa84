"""State, traffic and time of `shard_state` on four ranks, with GPT-2's shapes.

The traffic is that of the loopback interface, so run it where nothing else uses that:
`python tools/loopback_only.py python -m benchmarks.sharding`. It needs about 16 GB.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import samestep as ss
from benchmarks import shapes
from benchmarks.sizes import sized

RANKS = 4
# Ours, and the quickest optimizer that torch's wrapper can be given.
OPTIMIZERS = {
    "AdamW": (ss.AdamW, torch.optim.AdamW),
    "LAMB": (ss.LAMB, ss.LAMB),
}


def state_bytes(numel: float, ranks: int, slots: int) -> float:
    """What a rank holds of so many float32 slots."""
    return 4 * slots * numel / ranks


def traffic_bytes(numel: float, ranks: int, weight_bytes: int) -> float:
    """What a rank sends in a step: gradients as float32, and then weights."""
    return (4 + weight_bytes) * numel * (ranks - 1) / ranks


def computed_table() -> str:
    """The manual's, in GB, for AdamW on bfloat16 weights, whose remainder is a third slot."""
    lines = ["| Model | Ranks | State | Sent | Unsharded state | Unsharded sent |"]
    lines.append("| --- | --- | --- | --- | --- | --- |")
    for billions in (7, 70):
        for ranks in (8, 64, 512):
            figures = [
                state_bytes(billions, ranks, slots=3),
                traffic_bytes(billions, ranks, weight_bytes=2),
                state_bytes(billions, 1, slots=3),
                traffic_bytes(billions, ranks, weight_bytes=4),
            ]
            cells = [f"{billions}B", str(ranks), *(f"{figure:.3g}" for figure in figures)]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


class Weights(nn.Module):
    """Its backward pass gives real gradients in autograd's order, for little arithmetic."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes.gpt2_small())

    def forward(self) -> Tensor:
        flat = (weight.view(-1) for weight in self.weights)
        return torch.stack([weight.dot(weight.detach()) for weight in flat]).sum()


class Figures(NamedTuple):
    seconds: float
    sent: float  # by each rank
    state: int


def _loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return int(next(line for line in lines if line.split()[0] == "lo:").split()[9])


def _race(
    backend: ss.Backend, builders: dict[str, Callable[[Weights], Any]], rounds: int
) -> dict[str, Figures]:
    torch.manual_seed(0)
    runs = {name: build(Weights()) for name, build in builders.items()}
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    for _ in range(5 + rounds):  # the first few warm up
        for name, (model, optimizer) in runs.items():
            backend.barrier()
            start, before = time.perf_counter(), _loopback_bytes()
            model().backward()
            optimizer.step()
            optimizer.zero_grad()
            backend.barrier()
            samples[name].append((time.perf_counter() - start, _loopback_bytes() - before))
    found = {}
    for name, (_, optimizer) in runs.items():
        seconds, sent = map(statistics.median, zip(*samples[name][5:], strict=True))
        states = getattr(optimizer, "optim", optimizer).state.values()
        held = sum(tensor.nbytes for state in states for tensor in state.values())
        most = backend.all_reduce(torch.tensor(held), "max")
        found[name] = Figures(seconds, sent / backend.world_size, int(most))
    return found


def measure(backend: ss.Backend, name: str, rounds: int) -> list[dict[str, Figures]]:
    ours, inner = OPTIMIZERS[name]

    def with_ours(model: Weights, **common: Any) -> Any:
        return model, ours(model.parameters(), backend=backend, **common)

    def with_zero(model: Weights, **options: Any) -> Any:
        wrapped = nn.parallel.DistributedDataParallel(model, **options)
        return wrapped, ZeroRedundancyOptimizer(model.parameters(), inner, fused=True)

    # Three at once would not fit, and the dense run is there for its bytes.
    sharded, found = partial(with_ours, shard_state=True), []
    for label, view in {"ZeRO": False, "ZeRO with bucket views": True}.items():
        rival = partial(with_zero, gradient_as_bucket_view=view)
        found.append(_race(backend, {"sharded": sharded, label: rival}, rounds))
        gc.collect()
    return [*found, _race(backend, {"dense": with_ours}, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(9, 1))
    rounds = parser.parse_args().rounds
    numel = sum(torch.Size(shape).numel() for shape in shapes.gpt2_small())
    for name in OPTIMIZERS:
        *races, last = ss.launch(partial(measure, name=name, rounds=rounds), "cpu", RANKS)[0]
        dense = last["dense"]
        for race in races:
            for label, cost in race.items():
                print(
                    f"{name}, {label:22} state {cost.state / dense.state:.3f} of dense, "
                    f"traffic {cost.sent / dense.sent:.3f} of dense, {cost.seconds * 1e3:.0f} ms"
                )
            (_, ours), (label, rival) = race.items()
            print(f"{name}: {ours.seconds / rival.seconds:.2f} of {label}, in time")
        print(
            f"{name} over the formula: state {ours.state / state_bytes(numel, RANKS, 2):.4f}, "
            f"traffic {ours.sent / traffic_bytes(numel, RANKS, 4):.4f}"
        )
    print(f"Computed, in GB for each rank:\n{computed_table()}")


if __name__ == "__main__":
    main()
