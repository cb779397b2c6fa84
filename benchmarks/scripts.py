"""Runs examples/scripts unmodified on each backend, and compares the weights with plain torch's.

    python -m benchmarks.scripts [--on cpu cpu*2 xla ...] [NAME ...]

Plain torch runs a copy in which "cuda" reads "cpu", in the same environment and without samestep.
A script that draws on the device, or computes in 16 bits, cannot end with the same weights
everywhere. There the last number that it prints is compared instead, and marked with ~.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from benchmarks.sizes import sized
from samestep.utils.trees import leaves

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = ROOT / "examples" / "scripts"
TARGETS = ["cpu", "cpu*2", "horovod*2", "xla", "strict", "cerebras:cpu", "cerebras:validate"]
WEIGHTS_WITHIN, PRINTED_WITHIN = 1e-4, 0.2


class Case(NamedTuple):
    script: str
    args: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # samestep's
    draws: bool = False  # on the device
    in_16_bits: bool = False


_SPECIAL = {
    "accumulation": Case("accumulation", flags=("--accumulation-steps", "2")),
    "diffusion": Case("diffusion", draws=True),
    "gan": Case("gan", draws=True),
    "mixed_precision": Case("mixed_precision", in_16_bits=True),
    "mixed_precision, no amp": Case("mixed_precision", ("--no-amp",)),
    "sentiment": Case("sentiment", draws=True),
    "sentiment, no dropout": Case("sentiment", ("--dropout", "0")),
    "vae": Case("vae", flags=("--reduction", "sum"), draws=True),
}
CASES = dict(sorted(({p.stem: Case(p.stem) for p in SCRIPTS.glob("*.py")} | _SPECIAL).items()))


class Ending(NamedTuple):
    weights: dict[object, torch.Tensor]
    printed: float


def python_for(backend: str) -> Path:
    """This Python, unless a vendor's environment has been built for the backend."""
    own = ROOT / ".envs" / backend.partition(":")[0] / "bin" / "python"
    return own if own.exists() else Path(sys.executable)


def ending_in(folder: str, output: str) -> Ending:
    pretrained = Path(folder, "model", "model.safetensors")
    if pretrained.exists():
        saved = load_file(pretrained)
    else:  # which takes nothing but tensors in plain containers
        saved = torch.load(Path(folder, "model.pt"), weights_only=True)
    return Ending(dict(leaves(saved)), float(re.findall(r"-?\d+\.\d{6}\b", output)[-1]))


def on_the_cpu(source: str) -> str:
    return re.sub(r'"cuda(:0)?"', '"cpu"', re.sub(r"\.cuda\([^)]*\)", ".cpu()", source))


def plain(case: Case, python: Path) -> Ending:
    source = on_the_cpu((SCRIPTS / f"{case.script}.py").read_text())
    if "lightning" in source:  # beside torch_xla, it would ask a metadata server about TPUs
        python = ROOT / ".envs" / "main" / "bin" / "python"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "plain.py").write_text(source)
        env = os.environ | {"USE_TORCH_XLA": "0", "TPU_SKIP_MDS_QUERY": "1"}
        command = [python, "plain.py", *case.args]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{case.script} failed under plain torch:\n{done.stderr}")
        return ending_in(folder, done.stdout)


def under_samestep(case: Case, target: str) -> tuple[dict, Ending | None, str]:
    """The result in JSON, the ending if there is one, and all that was printed."""
    backend, _, ranks = target.partition("*")
    command = [python_for(backend), "-m", "samestep", "run", "--json", "--backend", backend]
    command += ["--ranks", ranks or "1", *case.flags, SCRIPTS / f"{case.script}.py", *case.args]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        result = json.loads(done.stdout or "{}")
        has_ended = result.get("status") == 0 and result["evidence"] != "lowered"
        return result, ending_in(folder, done.stderr) if has_ended else None, done.stderr


def gap(ours: Ending, theirs: Ending) -> float:
    """The largest difference of any weight or buffer."""
    assert ours.weights.keys() == theirs.weights.keys(), "the files have different keys"
    pairs = ((value, theirs.weights[key]) for key, value in ours.weights.items())
    return max((a.double() - b.double()).abs().max().item() for a, b in pairs)


def verdict(case: Case, target: str, references: dict[object, Ending]) -> str:
    """A cell of the table. It begins with FAILED for anything but a right result or a refusal."""
    try:
        result, ours, output = under_samestep(case, target)
    except Exception as error:  # its file does not open here
        return f"FAILED: {error!r:.200}"
    if result.get("findings"):
        lines = sorted({f"{Path(f['file']).stem}:{f['line']}" for f in result["findings"]})
        return f"refused at {', '.join(lines)}"
    if result.get("status") == 0 and result["lowered"]:
        return "lowers"
    if ours is None:
        return f"FAILED: {result.get('error') or output[-300:]!r:.300}"
    python = python_for(target.partition("*")[0])
    if (case, python) not in references:
        references[case, python] = plain(case, python)
    theirs = references[case, python]
    if case.in_16_bits or (case.draws and target == "xla"):
        error = abs(ours.printed / theirs.printed - 1)
        return f"{'' if error <= PRINTED_WITHIN else 'FAILED: '}~{error:.1%}"
    error = gap(ours, theirs)
    return f"{'' if error <= WEIGHTS_WITHIN else 'FAILED: '}{error:.0e}".replace("0e+00", "0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sized(list(CASES), ["distillation"]))
    parser.add_argument("--on", nargs="+", default=sized(TARGETS, ["cpu"]), metavar="BACKEND[*N]")
    args, references = parser.parse_args(), dict[object, Ending]()
    print(f"| Script | {' | '.join(args.on)} |\n|{' --- |' * (len(args.on) + 1)}")
    for name in args.names:
        cells = [verdict(CASES[name], target, references) for target in args.on]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
