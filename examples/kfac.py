"""K-FAC on handwritten digits, set up from flags: `python examples/kfac.py --damping 0.03`.

For several ranks, start it with `torchrun --nproc-per-node 2` or `horovodrun -np 2`.
On Cerebras, add `--use-inv-kfac`.
"""

import argparse
from functools import partial
from importlib.resources import files

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep as ss

STEPS_IN_AN_EPOCH = 14


def make_loader(batch_size):
    """The UCI digits, of which samestep ships a copy."""
    table = np.loadtxt(files("samestep") / "compat_tests/data/digits.csv.gz", delimiter=",")
    images = torch.from_numpy(table[:, :64] / 8 - 1).float().view(-1, 1, 8, 8)
    digits = TensorDataset(images, torch.from_numpy(table[:, 64]).long())
    return DataLoader(digits, batch_size, shuffle=True, drop_last=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    ss.add_arguments(parser)
    ss.add_kfac_arguments(parser)
    parser.add_argument("--epochs", type=int, default=10)
    parser.set_defaults(base_lr=0.02)
    args = parser.parse_args()

    backend = ss.get_backend(args.backend)
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 3), nn.Tanh(), nn.Conv2d(16, 32, 3, 2), nn.Tanh(), nn.Flatten()
    model = backend.prepare(nn.Sequential(*layers, nn.Linear(32 * 2 * 2, 10)))
    passes = args.batches_per_allreduce
    args.base_lr *= backend.world_size * passes  # the lr grows with the batch
    optimizer, preconditioner, schedulers = ss.get_optimizer(model, args)

    @backend.step
    def train_step(images, labels):
        total = 0
        for x, y in zip(images.chunk(passes), labels.chunk(passes), strict=True):
            loss = F.cross_entropy(model(x), y) / passes
            loss.backward()
            total = total + loss.detach()
        if preconditioner is not None:
            preconditioner.step()
        optimizer.step()
        optimizer.zero_grad()
        return backend.all_reduce(total, "mean")

    loader = partial(make_loader, 32 * backend.world_size * passes)
    for epoch in range(args.epochs):
        losses = []
        for images, labels in backend.batches(loader, steps=STEPS_IN_AN_EPOCH):
            backend.on_host(losses.append, train_step(images, labels))
        for scheduler in schedulers:
            scheduler.step()
        if backend.rank == 0 and losses:
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

    if backend.rank == 0:
        if preconditioner is not None:
            print(preconditioner.report())
        print(f"{backend.name} on {backend.device_name}, evidence: {backend.evidence}")


if __name__ == "__main__":
    main()
