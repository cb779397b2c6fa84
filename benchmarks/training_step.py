"""A whole training step of ours, beside each vendor's own way of taking it."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import nn

import samestep as ss
from benchmarks.timing import race

SGD = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4}


def against_native(backend: ss.Backend) -> dict[str, float]:
    """Median seconds for 16 layers of 1024x1024 on 32 rows a rank: "ours" and "native"."""
    torch.manual_seed(0)
    net = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(1024, 1024), nn.Tanh())))
    native, ours = copy.deepcopy(net).to(backend.device), backend.prepare(net)
    batch = torch.randn(32, 1024).to(backend.device)
    fused = {"fused": True} if backend.capabilities.eager else {}
    optimizer = torch.optim.SGD(native.parameters(), **SGD, **fused)
    if backend.name == "horovod":
        import horovod.torch as hvd

        optimizer = hvd.DistributedOptimizer(optimizer, native.named_parameters())
    elif backend.world_size > 1:
        native = nn.parallel.DistributedDataParallel(native)

    def stepper(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], object]:
        @backend.step
        def step() -> torch.Tensor:
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return lambda: step().item()  # the read waits for the device

    our_optimizer = ss.SGD(ours.parameters(), backend=backend, fused=True, **SGD)
    return race({"native": stepper(native, optimizer), "ours": stepper(ours, our_optimizer)}, 31)
