"""K-FAC on handwritten digits, set up from flags: `python examples/kfac.py --damping 0.03`.

For several ranks, start it with `torchrun --nproc-per-node 2` or `horovodrun -np 2`.
On Cerebras, add `--use-inv-kfac`.
"""

import argparse
from functools import partial

import torch.nn.functional as F

import samestep as ss
from samestep.compat_tests.workloads import digits

STEPS_IN_AN_EPOCH = 14


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    ss.add_arguments(parser)
    ss.add_kfac_arguments(parser)
    parser.add_argument("--epochs", type=int, default=10)
    parser.set_defaults(base_lr=0.02)
    args = parser.parse_args()

    backend = ss.get_backend(args.backend)
    model = backend.prepare(digits.make_net(seed=0))
    passes = args.batches_per_allreduce
    args.base_lr *= backend.world_size * passes  # the rate grows with the batch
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

    batch_size = 32 * backend.world_size * passes
    for epoch in range(args.epochs):
        losses = []
        loader = partial(digits.training_batches, epoch, batch_size)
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
