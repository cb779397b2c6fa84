"""Trains tiny models from transformers on each vendor and on strict, beside plain torch.

    python -m benchmarks.models [FAMILY ...]        # needs `make envs`

With `--results FILE` it keeps each verdict as it comes, and a second call goes on from there.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import json
import os
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import samestep as ss
from benchmarks import families
from samestep.compat_tests.workloads import zoo
from samestep.processes import child
from samestep.utils.callers import raising_site

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENTS = {
    "strict": "main",
    "xla": "xla",
    "cerebras:cpu": "cerebras",
    "cerebras:validate": "cerebras",
}
OK = "ok"


def verdict(backend: ss.Backend, name: str, model: object = None) -> str:
    """`OK`, or a word for what went wrong and then the details."""
    model, data = model or families.build(name), families.batches(name)
    with _without_casts(backend):
        expected = zoo.in_plain_torch(model, data)
    before = _fallbacks(backend)
    try:
        faults = zoo.faults(backend, model, data, expected)
    except ss.PortabilityError as error:
        found = error.findings[0]
        return f"refused: {Path(found.file).name}:{found.line}: {found.reason}"
    except Exception as error:  # vendors raise many kinds
        file, line = raising_site(error)
        return f"refused: {Path(file).name}:{line}: {' '.join(str(error).split())[:400]}"
    if faults:
        return f"wrong: {', '.join(faults)}"
    left = [name for name, count in _fallbacks(backend).items() if count > before.get(name, 0)]
    return f"slow: right, but with {', '.join(left)} on the host" if left else OK


def _without_casts(backend: ss.Backend) -> contextlib.AbstractContextManager[object]:
    """Once Cerebras's tracer has run, it casts every call in the process, on the CPU too."""
    if backend.capabilities.numbers or backend.lowering is None:
        return contextlib.nullcontext()
    return importlib.import_module("cerebras.pytorch").amp.disable_casts()


def _fallbacks(backend: ss.Backend) -> dict[str, int]:
    counts = backend.inspector.graph_counts() if backend.inspector else {}
    return {name: count for name, count in counts.items() if name.startswith("aten::")}


def judge(backend_name: str, names: list[str], results: Path) -> None:
    """One backend's part, in its own environment."""
    warnings.simplefilter("ignore")
    backend, forks = ss.get_backend(backend_name), backend_name == "cerebras:validate"
    models = {name: families.build(name) for name in names}  # before the tracer replaces functions
    if forks:  # loads, once, what each fork would
        zoo.on_backend(backend, zoo.Audio(), zoo.batches(1))
    for name, model in models.items():
        case = partial(verdict, backend, name, model)
        gc.freeze()
        try:
            found = child.forked(case) if forks else case()  # a failed trace spoils the process
        except child.Lost as error:
            found = f"crashed: {error}"
        print(f"{name} on {backend_name}: {found}", flush=True)
        with results.open("a") as file:
            print(json.dumps([name, backend_name, found]), file=file)


def read(results: Path) -> dict[tuple[str, str], str]:
    lines = results.read_text().splitlines() if results.exists() else []
    return {(name, backend): found for name, backend, found in map(json.loads, lines)}


def report(found: dict[tuple[str, str], str]) -> None:
    parts = {
        "Studied": families.STUDIED,
        "Held out": families.HELD_OUT,
        "Variants": families.VARIANTS,
    }
    for title, part in parts.items():
        rows = {
            name: [found[name, backend].partition(":")[0] for backend in ENVIRONMENTS]
            for name in part
            if all((name, backend) in found for backend in ENVIRONMENTS)
        }
        working = sum(set(row) == {OK} for row in rows.values())
        false = sum(row[0] == OK and set(row) != {OK} for row in rows.values())
        print(f"\n{title}: {working} of {len(rows)} work everywhere; {false} false passes.\n")
        print(f"| Family | Kind | {' | '.join(ENVIRONMENTS)} |\n{'| --- ' * 6}|")
        for name, row in rows.items():
            print(f"| {name} | {part[name].kind} | {' | '.join(row)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAMILY", default=list(families.FAMILIES))
    parser.add_argument("--results", type=Path)
    parser.add_argument("--only", choices=ENVIRONMENTS, help="one backend, in this environment")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = (args.results or Path(folder, "results")).resolve()
        os.chdir(folder)  # where Cerebras leaves its dumps
        for backend in [args.only] if args.only else ENVIRONMENTS:
            done = read(results)
            names = [name for name in args.names if (name, backend) not in done]
            if names and args.only:
                judge(backend, names, results)
            elif names:
                python = ROOT / ".envs" / ENVIRONMENTS[backend] / "bin" / "python"
                flags = ["--only", backend, "--results", results]
                command = [python, "-m", "benchmarks.models", *flags, *names]
                subprocess.run(
                    command, cwd=ROOT, env=os.environ | {"PJRT_DEVICE": "CPU"}, check=True
                )
        if not args.only:
            report(read(results))


if __name__ == "__main__":
    main()
