"""The time of a step of GPT-2 small on the CPU under `samestep run`, over that under `python`.

One script runs in both processes, which take their steps in turn.
"""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.sizes import sized
from benchmarks.timing import race

SCRIPT = """
import sys, torch, transformers
device = "cuda" if torch.cuda.is_available() and sys.argv[1] == "run" else "cpu"
torch.manual_seed(0)
config = transformers.GPT2Config(**{options})
model = transformers.GPT2LMHeadModel(config).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
loader = torch.utils.data.DataLoader(torch.randint(config.vocab_size, (1000, 64)), batch_size=2)
for request, tokens in zip(sys.stdin, loader):
    loss = model(tokens.to(device), labels=tokens.to(device)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item(), flush=True)
"""


def step(process: subprocess.Popen[str]) -> float:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    options = sized({}, {"n_layer": 1, "n_embd": 24, "vocab_size": 50})
    commands = {"python": [], "run": ["-m", "samestep", "run", "--backend", "cpu"]}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as processes:
        (script := Path(folder, "gpt2.py")).write_text(SCRIPT.format(options=options))
        steps = {}
        for name, command in commands.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([sys.executable, *command, script, name], **pipes)
            steps[name] = partial(step, processes.enter_context(process))
        seconds = race(steps, rounds)
    ratio = seconds["run"] / seconds["python"]
    print(f"A step takes {seconds['python']:.3f} s under python, and {ratio:.3f} of that under run")


if __name__ == "__main__":
    main()
