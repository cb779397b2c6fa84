"""How long the host takes to record a step of GPT-2 on XLA, beside plain torch_xla.

    .envs/xla/bin/python -m benchmarks.recording

The model has GPT-2 small's twelve layers and is narrow, since recording does not depend on widths.
The two take turns in processes of their own, because selecting the backend changes XLA's kernels.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import time
from multiprocessing.connection import Connection

import torch

import samestep as ss
from benchmarks.sizes import sized

STEPS, WARM_UP, LAYERS = sized((30, 3, 12), (1, 0, 1))


def serve(link: Connection, is_ours: bool) -> None:
    os.environ["PJRT_DEVICE"] = "CPU"
    import torch_xla
    import transformers

    config = transformers.GPT2Config(n_layer=LAYERS, n_embd=24, vocab_size=128, n_positions=16)
    model, tokens = transformers.GPT2LMHeadModel(config).train(), torch.randint(128, (2, 16))
    optimizer: torch.optim.Optimizer
    if is_ours:
        backend = ss.get_backend("xla")
        optimizer = ss.AdamW(backend.prepare(model).parameters(), backend=backend)
    else:
        optimizer = torch.optim.AdamW(model.to(torch_xla.device()).parameters(), capturable=True)
    tokens = tokens.to(torch_xla.device())

    def step() -> float:
        start = time.process_time()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - start

    marked = backend.step(step) if is_ours else step
    while link.recv():
        seconds = marked()
        torch_xla.sync(wait=True)
        torch_xla.core.xla_model.wait_device_ops()
        link.send(seconds)


def main() -> None:
    context, links = multiprocessing.get_context("spawn"), []
    for is_ours in (True, False):
        link, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, is_ours), daemon=True).start()
        links.append(link)
    times: list[list[float]] = [[], []]
    for _ in range(WARM_UP + STEPS):
        for link, seconds in zip(links, times, strict=True):
            link.send(True)
            seconds.append(link.recv())
    for link in links:
        link.send(False)
    ours, plain = (statistics.median(seconds[WARM_UP:]) for seconds in times)
    print(f"{ours * 1e3:.0f} ms beside {plain * 1e3:.0f} ms: {ours / plain:.2f} (target 1)")


if __name__ == "__main__":
    main()
