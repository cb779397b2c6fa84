"""One script for every backend: `python examples/train.py --backend xla`.

For several ranks, start it with torchrun, horovodrun, mpirun or srun.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep as ss


def make_loader():
    """Points, labelled by their quadrant."""
    points = torch.randn(512, 2, generator=torch.Generator().manual_seed(0))
    labels = (points[:, 0] > 0) * 2 + (points[:, 1] > 0)
    return DataLoader(TensorDataset(points, labels), batch_size=64)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    ss.add_arguments(parser)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 4))

    backend = ss.get_backend(args.backend)
    model = backend.prepare(net)  # moves it, keeps tied weights, makes ranks agree
    lr = ss.schedules.cosine(0.5, args.steps)  # runs on the device, so a wafer follows it too
    optimizer = ss.LARS(model.named_parameters(), lr=lr, eta=0.2, backend=backend)

    @backend.step  # an eager call, an XLA graph or a Cerebras trace
    def train_step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return backend.all_reduce(loss, "mean")

    def log(loss):
        if backend.rank == 0:
            print(f"loss {loss.item():.6f}")

    for x, y in backend.batches(make_loader, steps=args.steps):
        backend.on_host(log, train_step(x, y))  # host reads happen only here

    if backend.rank == 0:
        print(f"{backend.name} on {backend.device_name}, evidence: {backend.evidence}")


if __name__ == "__main__":
    main()
