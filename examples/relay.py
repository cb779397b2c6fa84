"""One run, relayed from stack to stack: cpu, Horovod on 2 ranks, XLA, Cerebras, and cpu again.

The vendors pin different versions of torch, so name the Python that has each:

    PJRT_DEVICE=CPU python examples/relay.py \\
        --xla .envs/xla/bin/python --cerebras .envs/cerebras/bin/python
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss

STEPS = 8  # in each leg
OPTIMIZERS = {
    "adamw": partial(ss.AdamW, lr=ss.schedules.cosine(0.03, 5 * STEPS)),
    "lars": partial(ss.LARS, lr=ss.schedules.cosine(0.5, 5 * STEPS), eta=0.02),
}


def make_batch(step):
    """Points, labelled by their quadrant."""
    points = torch.randn(64, 2, generator=torch.Generator().manual_seed(step))
    return points, (points[:, 0] > 0) * 2 + (points[:, 1] > 0)


def make_loader(first, steps):
    return [make_batch(step) for step in range(first, first + steps)]


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 4))


def train(backend, name, path, steps):
    """Take `steps` steps, from the checkpoint at `path` if there is one, and save there."""
    model = backend.prepare(make_net())
    optimizer = OPTIMIZERS[name](model.named_parameters(), backend=backend)
    progress = {"step": 0}
    if path.exists():
        ss.load(path, model=model, optimizer=optimizer, progress=progress)

    @backend.step
    def train_step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    last = progress["step"] + steps
    for x, y in backend.batches(partial(make_loader, progress["step"], steps), steps):
        train_step(x, y)
        progress["step"] += 1
        if progress["step"] == last:  # inside the loop, where a wafer still has the weights
            ss.save(path, model=model, optimizer=optimizer, progress=progress)
    return last


def leg(backend, folder):
    for name in OPTIMIZERS:
        last = train(backend, name, folder / name, STEPS)
    return f"to step {last:2}: {backend.world_size} x {backend.name}, evidence: {backend.evidence}"


def weights_in(path):
    net = make_net()
    ss.load(path, model=net)
    return nn.utils.parameters_to_vector(net.parameters())


def relay(args, folder):
    legs = [
        ("cpu", 1, None),
        ("horovod", 2, args.horovod),
        ("xla", 1, args.xla),
        ("cerebras:cpu", 1, args.cerebras),
        ("cpu", 1, None),
    ]
    for backend, ranks, python in legs:
        if python is None:
            print(ss.launch(leg, backend, ranks, (folder,))[0], flush=True)
        else:
            command = [python, __file__, "--folder", folder, "--leg", backend, str(ranks)]
            subprocess.run(command, check=True)
    for name in OPTIMIZERS:
        train(ss.get_backend("cpu"), name, folder / f"{name}-unbroken", len(legs) * STEPS)
        gap = (weights_in(folder / name) - weights_in(folder / f"{name}-unbroken")).abs().max()
        print(f"{name} ends within {gap:.1e} of the unbroken run")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for vendor in ("horovod", "xla", "cerebras"):
        parser.add_argument(f"--{vendor}", metavar="PYTHON", help="default: this one")
    parser.add_argument("--folder", type=Path, help="a new folder, to keep the checkpoints")
    parser.add_argument("--leg", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.leg:
        print(ss.launch(leg, args.leg[0], int(args.leg[1]), (args.folder,))[0])
    elif args.folder and args.folder.exists():
        sys.exit(f"{args.folder} exists. Name a new folder.")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            relay(args, args.folder or Path(scratch))


if __name__ == "__main__":
    main()
