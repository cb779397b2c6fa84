"""One run, relayed from stack to stack: cpu, Horovod on 2 ranks, XLA, Cerebras, and cpu again.

With --sharded it goes from one rank to three with `shard_state`, Horovod on two with it, FSDP2,
XLA's SPMD and Cerebras.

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

STEPS = 40  # at most, in all
# Each leg's backend, its ranks, and how it shards.
PLAIN = [
    ("cpu", 1, None),
    ("horovod", 2, None),
    ("xla", 1, None),
    ("cerebras:cpu", 1, None),
    ("cpu", 1, None),
]
SHARDED = [
    ("cpu", 1, None),
    ("cpu", 3, "shard_state"),
    ("horovod", 2, "shard_state"),
    ("cpu", 2, "FSDP2"),
    ("xla:spmd", 1, "shard_state"),
    ("cerebras:cpu", 1, None),
]
OPTIMIZERS = {
    "adamw": partial(ss.AdamW, lr=ss.schedules.cosine(0.03, STEPS)),
    "lars": partial(ss.LARS, lr=ss.schedules.cosine(0.5, STEPS), eta=0.02),
}


def make_batch(step):
    """Points, labelled by their quadrant."""
    points = torch.randn(60, 2, generator=torch.Generator().manual_seed(step))
    return points, (points[:, 0] > 0) * 2 + (points[:, 1] > 0)


def make_loader(first, steps):
    return [make_batch(step) for step in range(first, first + steps)]


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 4))


def build(backend, name, sharding):
    if sharding == "FSDP2":  # which exchanges the gradients itself
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(make_net(), mesh=init_device_mesh("cpu", (backend.world_size,)))
        return model, OPTIMIZERS[name](model.named_parameters())
    model = backend.prepare(make_net())
    options = {"backend": backend, "shard_state": sharding == "shard_state"}
    return model, OPTIMIZERS[name](model.named_parameters(), **options)


def train(backend, name, path, steps, sharding=None):
    """Take `steps` steps, from the checkpoint at `path` if there is one, and save there."""
    model, optimizer = build(backend, name, sharding)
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


def leg(backend, folder, steps, sharding):
    for name in OPTIMIZERS:
        last = train(backend, name, folder / name, steps, sharding)
    stack = f"{backend.world_size} x {backend.name}" + (f" with {sharding}" if sharding else "")
    return f"to step {last:2}: {stack}, evidence: {backend.evidence}"


def run_leg(legs, index, folder):
    backend, ranks, sharding = legs[index]
    print(ss.launch(leg, backend, ranks, (folder, STEPS // len(legs), sharding))[0], flush=True)


def weights_in(path):
    net = make_net()
    ss.load(path, model=net)
    return nn.utils.parameters_to_vector(net.parameters())


def relay(args, legs, folder):
    for index, (backend, _, _) in enumerate(legs):
        if python := getattr(args, backend.partition(":")[0], None):
            command = [python, __file__, "--folder", folder, "--leg", str(index)]
            subprocess.run(command + ["--sharded"] * args.sharded, check=True)
        else:
            run_leg(legs, index, folder)
    steps = STEPS // len(legs) * len(legs)
    for name in OPTIMIZERS:
        train(ss.get_backend("cpu"), name, folder / f"{name}-unbroken", steps)
        gap = (weights_in(folder / name) - weights_in(folder / f"{name}-unbroken")).abs().max()
        print(f"{name} ends within {gap:.1e} of the unbroken run")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for vendor in ("horovod", "xla", "cerebras"):
        parser.add_argument(f"--{vendor}", metavar="PYTHON", help="default: this one")
    parser.add_argument("--folder", type=Path, help="a new folder, to keep the checkpoints")
    parser.add_argument("--sharded", action="store_true", help="go through the ways to shard")
    parser.add_argument("--leg", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    legs = SHARDED if args.sharded else PLAIN
    if args.leg is not None:
        run_leg(legs, args.leg, args.folder)
    elif args.folder and args.folder.exists():
        sys.exit(f"{args.folder} exists. Name a new folder.")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            relay(args, legs, args.folder or Path(scratch))


if __name__ == "__main__":
    main()
