"""Trains tiny models from four libraries on each vendor and on strict, beside plain torch.

    python3 tools/envs.py main xla cerebras xla-models cerebras-models
    python -m benchmarks.models [FAMILY ...]

With `--results FILE` it keeps each verdict as it comes, and a second call goes on from there.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product
from pathlib import Path

import torch

import samestep as ss
from benchmarks import families
from samestep.compat_tests.workloads import zoo
from samestep.processes import child
from samestep.utils.callers import raising_site

ROOT = Path(__file__).resolve().parent.parent
EVIDENCE, MARK = ROOT / "docs" / "evidence.md", "<!-- benchmarks.models -->\n"
#: For each backend, the one with transformers 4, and the one with 5 and the other libraries.
ENVIRONMENTS = {
    "strict": ("main", "xla-models"),
    "xla": ("xla", "xla-models"),
    "cerebras:cpu": ("cerebras", "cerebras-models"),
    "cerebras:validate": ("cerebras", "cerebras-models"),
}
OK, ABSENT = "ok", "absent"
Verdicts = dict[tuple[str, ...], str]  # by family, backend and environment


def verdict(backend: ss.Backend, name: str, model: object = None) -> str:
    """`OK`, or a word for what went wrong and then the details."""
    model, data = model or families.build(name), families.batches(name)
    try:
        with _without_casts(backend):
            expected = zoo.in_plain_torch(model, data)
    except Exception as error:  # a library may need a newer torch than the vendor allows
        return f"{ABSENT}: plain torch {torch.__version__} fails too: {error}"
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


def judge(backend_name: str, names: list[str], keep: Callable[[str, str], None]) -> None:
    """One backend's part, in this environment."""
    warnings.simplefilter("ignore")
    models = {name: families.build(name) for name in names}  # before the tracer replaces functions
    backend, forks = ss.get_backend(backend_name), backend_name == "cerebras:validate"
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
        keep(name, found)


def environments(name: str, backend: str) -> list[str]:
    """Where a family runs. One from transformers runs on both of its major versions."""
    is_in_both = families.FAMILIES[name].library == "transformers"
    return list(ENVIRONMENTS[backend][0 if is_in_both else 1 :])


def read(results: Path) -> Verdicts:
    lines = results.read_text().splitlines() if results.exists() else []
    return {tuple(key): found for *key, found in map(json.loads, lines)}


def write(results: Path, backend: str, environment: str, name: str, found: str) -> None:
    with results.open("a") as file:
        print(json.dumps([name, backend, environment, found]), file=file)


def judge_in(environment: str, backend: str, names: list[str], results: Path) -> None:
    """Those of `names` that `results` lacks."""

    def left() -> list[str]:
        done = read(results)
        return [name for name in names if (name, backend, environment) not in done]

    python = ROOT / ".envs" / environment / "bin" / "python"
    command = [python, "-m", "benchmarks.models", "--only", backend, "--results", results]
    while left():
        done = subprocess.run([*command, *left()], cwd=ROOT, check=False)
        if done.returncode != -signal.SIGABRT:  # by which XLA refuses some graphs
            done.check_returncode()
        elif left():
            write(results, backend, environment, left()[0], "crashed: it aborted")


def missed(found: Verdicts, names: list[str]) -> Iterator[tuple[str, str]]:
    """Each family that `strict` has passed, with an environment in which a vendor has not.

    Its libraries may be older there, so `strict` is wrong only if it passes those too.
    """
    for name, backend in product(names, ENVIRONMENTS):
        pairs = zip(environments(name, "strict"), environments(name, backend), strict=True)
        for ours, theirs in pairs:
            has_failed = found[name, backend, theirs].partition(":")[0] not in (OK, ABSENT)
            if has_failed and found[name, "strict", ours] == OK:
                yield name, theirs


def report(found: Verdicts, names: list[str]) -> str:
    """The support table of docs/evidence.md."""
    working: dict[str, list[str]] = {families.FAMILIES[name].library: [] for name in names}
    exceptions = []
    false_passes = len({n for n, where in missed(found, names) if found[n, "strict", where] == OK})
    for name in names:
        runs = {b: [found[name, b, e] for e in environments(name, b)] for b in ENVIRONMENTS}
        words = [[text.partition(":")[0] for text in row] for row in runs.values()]
        if all(set(row) - {ABSENT} == {OK} for row in words):
            working[families.FAMILIES[name].library].append(name)
        if set(chain(*words)) != {OK}:
            exceptions.append(f"| {name} | {' | '.join(map(' / '.join, words))} |")
    good, total = (sum(":" not in n for n in part) for part in (chain(*working.values()), names))
    lines = [f"{good} of {total} families work everywhere. `strict` wrongly passes {false_passes}."]
    lines += ["", "| Library | Work everywhere |", "| --- | --- |"]
    lines += [f"| {library} | {', '.join(sorted(part))} |" for library, part in working.items()]
    if exceptions:
        lines += ["", f"| Family | {' | '.join(ENVIRONMENTS)} |", f"{'| --- ' * 5}|", *exceptions]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAMILY", default=list(families.FAMILIES))
    parser.add_argument("--results", type=Path)
    parser.add_argument("--only", choices=ENVIRONMENTS, help="one backend, in this environment")
    parser.add_argument("--update-docs", action="store_true", help="put the table in the evidence")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = (args.results or Path(folder, "results")).resolve()
        os.environ |= {"PJRT_DEVICE": "CPU", "HF_HUB_OFFLINE": "1"}
        os.chdir(folder)  # where Cerebras leaves its dumps
        if args.only:
            keep = partial(write, results, args.only, Path(sys.prefix).name)
            judge(args.only, args.names, keep)
            return
        for backend, both in ENVIRONMENTS.items():
            for environment in both:
                names = [name for name in args.names if environment in environments(name, backend)]
                judge_in(environment, backend, names, results)
        for name, environment in missed(read(results), args.names):
            judge_in(environment, "strict", [name], results)
        print(table := report(read(results), args.names))
    if args.update_docs:
        before, _, after = EVIDENCE.read_text().split(MARK)
        EVIDENCE.write_text(MARK.join([before, f"\n{table}\n", after]))


if __name__ == "__main__":
    main()
