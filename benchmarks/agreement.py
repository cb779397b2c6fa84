"""Sets strict's verdicts on other people's optimizers beside those of the real vendors.

    python -m benchmarks.agreement            # needs `make envs`

It checks, with default arguments, the optimizers of torch.optim and of Cerebras, and every third of
pytorch-optimizer. strict runs in each vendor's environment, so that both judge the same code.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import importlib.util
import inspect
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import samestep as ss
from benchmarks.sizes import sized
from samestep.processes import child

ENVIRONMENTS = Path(__file__).resolve().parent.parent / ".envs"
JUDGES = {"xla": "xla", "cerebras": "cerebras:validate"}
PACKAGES = ["torch.optim", "pytorch_optimizer", "cerebras.pytorch.optim"]

REFUSALS = {"host-read", "dynamic-shape", "operation"}
#: For each vendor, its questions, and the kinds of finding that answer each with yes.
QUESTIONS = {
    "xla": {
        "reads the host": {"host-read"},
        "has a value-dependent shape": {"dynamic-shape"},
        "falls back or fails": {"operation", "host-tensor"},
        "compiles in every step": {"recompile"},
    },
    "cerebras": {
        "is refused by the tracer": REFUSALS,
        "loses state": {"late-state"},
        "captures a host tensor": {"host-tensor"},
        "freezes Python state": {"python-state"},
    },
}
Record = dict[str, Any]


def optimizers(vendor: str, every: int) -> Iterator[tuple[str, Any]]:
    """The optimizer classes that the packages export, in the order of their names."""
    for package in sized(PACKAGES if vendor == "cerebras" else PACKAGES[:-1], PACKAGES[:1]):
        classes = [
            (f"{package}:{name}", value)
            for name, value in sorted(vars(importlib.import_module(package)).items())
            if isinstance(value, type) and issubclass(value, torch.optim.Optimizer)
            if name != "Optimizer"
        ]
        yield from sized(classes[:: every if package == "pytorch_optimizer" else 1], classes[-2:-1])


def kinds_found(optimizer: Any, vendor: str, backend: str) -> list[str] | str:
    """The kinds of finding that concern `vendor`, or why there is no verdict."""
    lr = inspect.signature(optimizer).parameters.get("lr")
    arguments: dict[str, Any] = {"lr": 0.01} if lr and lr.default is lr.empty else {}
    if optimizer is torch.optim.LBFGS:
        arguments = {"max_iter": 1}  # XLA would compile thousands of graphs for its 20
    if backend == "strict" and optimizer.__module__.startswith("cerebras."):
        ss.get_backend("cerebras:cpu")  # they cannot be built without one
    if backend == "strict":
        arguments["vendors"] = [vendor]
    try:
        report = ss.check(optimizer, backend=backend, **arguments)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return sorted({found.kind for found in report.findings if vendor in found.vendors})


def measure(vendor: str, results: Path, every: int) -> None:
    """In the vendor's environment: add to `results` each verdict that is not yet there."""
    warnings.simplefilter("ignore")
    records = read(results)
    for name, optimizer in optimizers(vendor, every):
        record = records.setdefault(name, {})
        for judge, backend in [("strict", "strict"), ("vendor", JUDGES[vendor])]:
            if judge not in record:
                record[judge] = "It crashed the process."  # which stands if it does
                results.write_text(json.dumps(records, indent=1))
                record[judge] = apart(partial(kinds_found, optimizer, vendor, backend), vendor)
                results.write_text(json.dumps(records, indent=1))


def apart(function: Callable[[], Any], vendor: str) -> Any:
    """Cerebras allows one backend in a process, and two are needed."""
    return child.forked(function) if vendor == "cerebras" else function()


def warm_up(vendor: str) -> None:
    """Start the vendor, and import once what each forked process would import for itself."""
    if vendor == "xla":
        ss.get_backend("xla")  # autograd counts the devices once, at its first use
    ss.check(torch.optim.SGD)
    if vendor == "cerebras":
        importlib.import_module("samestep.backends.cerebras.foreign")
        gc.freeze()


def read(results: Path) -> dict[str, Record]:
    return json.loads(results.read_text()) if results.exists() else {}


def run_in_environment(vendor: str, results: Path, every: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # It is pure Python, so the vendors' environments can borrow this one's copy.
        spec: Any = importlib.util.find_spec("pytorch_optimizer")
        Path(folder, "pytorch_optimizer").symlink_to(Path(spec.origin).parent)
        python = ENVIRONMENTS / vendor / "bin" / "python"
        command = [python, __file__, "--measure", vendor, "--results", results, f"--every={every}"]
        path = f"{folder}{os.pathsep}{ENVIRONMENTS.parent}"
        environment = os.environ | {"PYTHONPATH": path, "PJRT_DEVICE": "CPU"}
        environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # counts stay the same
        while True:
            before = read(results)
            done = subprocess.run(command, env=environment, cwd=folder, stdout=sys.stderr)
            if done.returncode >= 0 or read(results) == before:  # after a crash, go on to the next
                return done.check_returncode()


def tabulate(vendor: str, by_name: dict[str, Record]) -> Iterator[str]:
    """The vendor's rows of the table, and then each disagreement."""
    records = [record | {"optimizer": name} for name, record in by_name.items()]
    judged = [r for r in records if isinstance(r["strict"], list) and isinstance(r["vendor"], list)]
    differences = []
    for question, kinds in [*QUESTIONS[vendor].items(), ("**has any finding**", None)]:
        tally: Counter[tuple[bool, bool]] = Counter()
        for record in judged:
            found = [set(record[judge]) for judge in ("strict", "vendor")]
            # The tracer stops at its first refusal, and so answers no other question.
            if vendor == "cerebras" and kinds not in (None, REFUSALS) and found[1] & REFUSALS:
                continue
            emulated, real = (bool(some if kinds is None else some & kinds) for some in found)
            tally[emulated, real] += 1
            if emulated != real:
                judge = "strict" if emulated else vendor
                differences.append(f"- only {judge} says that {record['optimizer']} {question}")
        cells = [tally[True, True], tally[False, False], tally[True, False], tally[False, True]]
        agreement = f"{(cells[0] + cells[1]) / max(1, sum(cells)):.1%}"
        yield f"| {vendor} | {question} | {' | '.join(map(str, cells))} | {agreement} |"
    packages = Counter(record["optimizer"].partition(":")[0] for record in judged)
    yield f"- {vendor} judged {', '.join(f'{n} of {name}' for name, n in packages.items())}"
    yield from differences
    for record in (record for record in records if record not in judged):
        why = record["strict" if isinstance(record["strict"], str) else "vendor"]
        yield f"- {vendor}: no verdict on {record['optimizer']}. {why}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="a folder that keeps verdicts between runs")
    parser.add_argument("--vendor", choices=JUDGES, help="ask only this one")
    parser.add_argument("--every", type=int, default=3, help="of pytorch-optimizer, every Nth")
    parser.add_argument("--measure", choices=JUDGES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        warm_up(args.measure)
        measure(args.measure, args.results, args.every)
        return
    lines: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.results or scratch).resolve()
        folder.mkdir(exist_ok=True)
        for vendor in [args.vendor] if args.vendor else JUDGES:
            run_in_environment(vendor, folder / f"{vendor}.json", args.every)
            lines += tabulate(vendor, read(folder / f"{vendor}.json"))
    print("| Vendor | The optimizer | Both | Neither | Only strict | Only the vendor | Agreement |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    print(*sorted(lines, key=lambda line: line.startswith("-")), sep="\n")


if __name__ == "__main__":
    main()
