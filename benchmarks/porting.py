"""Ports other people's optimizers, and sets each port beside its original.

    python -m benchmarks.porting --results FOLDER     # needs `make envs`; resumes from FOLDER
    python -m benchmarks.porting --cost               # time and memory on ResNet-50's shapes

It takes torch.optim, pytorch-optimizer, transformers' Adafactor, prodigyopt's Prodigy, the caching
RAdam of torch-optimizer and, with `--timm FOLDER`, timm.optim, which comes from
`pip install --no-deps --target FOLDER timm`. Each gets its default arguments.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import importlib.util
import inspect
import itertools
import json
import os
import pkgutil
import random
import resource
import subprocess
import sys
import tempfile
import time
import types
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import samestep as ss
from samestep.porting.captured import summary
from samestep.processes import child

ROOT = Path(__file__).resolve().parent.parent
#: Each column's environment, and its backend.
COLUMNS = {
    "strict": ("main", "strict"),
    "cpu": ("main", "cpu"),
    "strict-2.4": ("cerebras", "strict"),
    "xla": ("xla", "xla"),
    "cerebras": ("cerebras", "cerebras:validate"),
}
SHAPES = [(6, 4), (4,), (3, 2, 2, 2), (5, 6)]
STEPS, VENDOR_STEPS = 30, 5
#: These are pure Python, so the vendors' environments can borrow this one's copies.
BORROWED = ("pytorch_optimizer", "prodigyopt:Prodigy", "torch_optimizer:RAdam")
OTHERS = ("transformers", "prodigyopt", "torch_optimizer")
READS = "transfers to the host"
PASSED, OUT = "passes", "out of scope"


def corpus(timm: Path | None = None) -> dict[str, Any]:
    """The optimizer classes, by package and name."""
    packages = ["torch.optim", "pytorch_optimizer"]
    adafactor = importlib.import_module("transformers.optimization").Adafactor
    importlib.import_module("pytorch_optimizer")  # both would take the timm below for a whole one
    if timm is not None:  # the rest of timm needs torchvision
        package = sys.modules["timm"] = types.ModuleType("timm")
        package.__path__ = [str(timm / "timm")]
        models = sys.modules["timm.models"] = types.ModuleType("timm.models")
        vars(models)["group_parameters"] = None
        packages.append("timm.optim")
    found = {
        f"{package}:{name}": value
        for package in packages
        for name, value in sorted(vars(importlib.import_module(package)).items())
        if isinstance(value, type) and issubclass(value, torch.optim.Optimizer)
        if value.__module__.startswith(package) and value is not torch.optim.Optimizer
    }
    found["transformers:Adafactor"] = adafactor
    found |= {name: pkgutil.resolve_name(name) for name in BORROWED[1:]}
    return {name: cls for cls, name in {cls: name for name, cls in reversed(found.items())}.items()}


def drawn(seed: int, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    draws = np.random.RandomState(seed)
    return [torch.from_numpy(draws.normal(size=shape)).float() for shape in shapes]


def build(cls: Any, params: list[Any], **common: Any) -> Any:
    """Two groups, with the class's own defaults."""
    original = getattr(cls, "_original", cls)
    lr = inspect.signature(original).parameters.get("lr")
    arguments = {"lr": 0.01} if lr and lr.default is lr.empty else {}
    optimizer = cls([{"params": params[:2]}, {"params": params[2:]}], **arguments, **common)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


class Job(NamedTuple):
    """What an original can train. The second group's rate is the first's over `ratio`."""

    shapes: list[tuple[int, ...]]
    ratio: int


def train(cls: Any, job: Job, steps: int, backend: Any = None, noise: float = 0) -> Tensor:
    """The weights after each step, under an `lr` that changes in every one."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model, shapes = nn.ParameterList(drawn(0, job.shapes)), job.shapes
    params = list(model if backend is None else backend.prepare(model))
    optimizer = build(cls, params, **({} if backend is None else {"backend": backend}))
    lrs, weights = [group.get("lr") for group in optimizer.param_groups], []
    for step in range(steps):
        for index, (group, lr) in enumerate(zip(optimizer.param_groups, lrs, strict=True)):
            if lr:
                group["lr"] = lr * (1 - step / 50) / job.ratio**index
        for param, grad, shake in zip(
            params, drawn(step + 1, shapes), drawn(step + 99, shapes), strict=True
        ):
            param.grad = (grad * (1 + noise * shake)).to(param.device)
        optimizer.step()
        weights.append(torch.cat([param.detach().cpu().reshape(-1) for param in params]))
    return torch.stack(weights)


def random_states() -> Any:
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1:3][0].tolist(),
        np.random.get_state()[2],
    )


def job_for(cls: Any, may_draw: bool) -> tuple[Job, Tensor] | None:
    """A job that `cls` trains on plain gradients, and the weights that it gives."""
    train(torch.optim.SGD, Job(SHAPES, 1), 1)
    seeded = random_states()
    for ratio, shapes in itertools.product((2, 1), (SHAPES, [(6, 4), (4, 4), (3, 5), (5, 6)])):
        try:
            weights = train(cls, job := Job(shapes, ratio), STEPS)
        except Exception:
            continue
        is_in_scope = weights.isfinite().all() and (may_draw or random_states() == seeded)
        return (job, weights) if is_in_scope else None
    return None


def compare(cls: Any, job: Job, right: Tensor, ours: Tensor) -> str:
    if torch.allclose(ours, right, rtol=1e-5, atol=1e-6):
        return PASSED
    gap = (ours - right).abs().max().item()
    # Some turn the last bit of a gradient into as much, by themselves.
    shaken = (train(cls, job, len(right), noise=2e-7) - right).abs().max().item()
    outcome = PASSED if gap <= 4 * shaken else "WRONG"
    return f"{outcome} by {gap:.1e}, where rounding the gradients moves it by {shaken:.1e}"


def on_xla(cls: Any, job: Job, right: Tensor, backend: Any) -> str:
    counts, is_checked, ported = [], [], ss.port(cls)

    class Counted(ported):  # type: ignore[misc, valid-type]
        def step(self, closure: Any = None) -> None:
            before = backend.inspector.graph_counts()
            super().step()
            after = dict(backend.inspector.graph_counts())
            is_checked.append(summary(self).is_checked)
            after[READS] = after.get(READS, 0) - is_checked[-1]
            counts.append(
                {
                    name: n - before.get(name, 0)
                    for name, n in after.items()
                    if n != before.get(name, 0)
                }
            )

    ours = train(Counted, job, VENDOR_STEPS, backend)
    if any(counts[2:]) or any(count.keys() - {"compilations"} for count in counts):
        return f"compiles or reads the host: {counts}"
    return compare(cls, job, right[:VENDOR_STEPS], ours) + ", with a check" * any(is_checked)


def on_cerebras(cls: Any, shapes: Any, backend: Any) -> str:
    class Model(nn.ParameterList):
        def forward(self, x: Tensor) -> Tensor:
            return sum((param * param).sum() for param in self) * x.mean()

        __call__ = nn.Module.__call__

    model = backend.prepare(Model(drawn(0, shapes)))
    optimizer = build(ss.port(cls), list(model), backend=backend)

    @backend.step
    def step(x: Tensor) -> Tensor:
        loss = model(x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    for (x,) in backend.batches(partial(list, [(torch.ones(2, 2),)]), steps=1):
        backend.on_host(print, step(x))
    lost = {"step", *summary(optimizer).written} - {
        name.rpartition(".")[2] for name in backend.lowering.carried
    }
    return f"loses {sorted(lost)}" if lost or backend.lowering.frozen else PASSED


def verdict(cls: Any, backend_name: str) -> str:
    """What becomes of one optimizer on one backend."""
    if (found := job_for(cls, may_draw=backend_name == "cpu")) is None:
        return OUT
    try:
        backend = ss.get_backend(backend_name)
        if backend_name == "cerebras:validate":
            return on_cerebras(cls, found[0].shapes, backend)
        if backend_name == "xla":
            return on_xla(cls, *found, backend)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = train(ss.port(cls), found[0], STEPS, backend)
        notes = (str(warning.message) for warning in caught)
        why = next((note.partition("once. ")[2] for note in notes if "as itself" in note), "")
        return compare(cls, *found, ours) + (why and f" as itself: {why}")
    except ss.PortabilityError as error:
        first = error.findings[0]
        return f"refused at {Path(first.file).name}:{first.line}: {first.reason}"
    except Exception as error:
        return f"FAILS with {' '.join(repr(error).split())[:300]}"


def read(results: Path) -> dict[str, str]:
    return json.loads(results.read_text()) if results.exists() else {}


def measure(column: str, args: argparse.Namespace) -> None:
    """In the column's environment: add each verdict that is not yet there."""
    warnings.simplefilter("ignore")
    backend, results = COLUMNS[column][1], args.results / f"{column}.json"
    verdicts, classes = read(results), corpus(args.timm)
    ported = read(args.results / "strict.json")
    if column not in ("strict", "cpu"):  # those that strict passes
        names = [name for name in sorted(classes) if ported.get(name, PASSED).startswith(PASSED)]
        torchs = [name for name in names if name.startswith("torch.")]
        classes = {name: classes[name] for name in [*torchs, *names[:: args.every]]}
    if column == "xla":
        ss.get_backend("xla")  # autograd counts the devices once, at its first use
    if column == "cerebras":
        importlib.import_module("samestep.backends.cerebras.backend")
        verdict(torch.optim.Adam, "cpu")  # imports what each fork would
        gc.freeze()
    for name, cls in classes.items():
        if name not in verdicts and any(word in name for word in args.only or [""]):
            ask = partial(verdict, cls, backend)
            verdicts[name] = child.forked(ask) if column == "cerebras" else ask()
            results.write_text(json.dumps(verdicts, indent=1))


def run_in_environment(column: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for package in (*(name.partition(":")[0] for name in BORROWED), "pytorch_ranger"):
            spec: Any = importlib.util.find_spec(package)
            Path(folder, package).symlink_to(Path(spec.origin).parent)
        python = ROOT / ".envs" / COLUMNS[column][0] / "bin" / "python"
        environment = os.environ | {"PYTHONPATH": folder, "PJRT_DEVICE": "CPU"}
        environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # counts stay the same
        command = [python, __file__, *sys.argv[1:], "--measure", column]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)


def tabulate(results: Path) -> Iterator[str]:
    columns = {
        column: {k: v for k, v in read(results / f"{column}.json").items() if v != OUT}
        for column in COLUMNS
    }
    yield f"| Package | {' | '.join(columns)} |"
    for package in ("torch.optim", "pytorch_optimizer", "timm.optim", *OTHERS, ""):
        rows = [
            [v for k, v in column.items() if k.startswith(package)] for column in columns.values()
        ]
        cells = (f"{sum(cell.startswith(PASSED) for cell in row)} of {len(row)}" for row in rows)
        yield f"| {package or 'All'} | {' | '.join(cells)} |"
    for column, verdicts in columns.items():
        yield from (
            f"- {column}: {name} {outcome}"
            for name, outcome in verdicts.items()
            if outcome != PASSED
        )


def cost() -> None:
    """What building a port takes, beyond the state that it allocates."""
    from benchmarks.shapes import resnet50

    ss.port(torch.optim.SGD)([nn.Parameter(torch.ones(2))], lr=0.1)  # imports
    for name, times in [("NAdam", 1), ("Adamax", 1), ("Adamax", 10)]:
        shapes = resnet50() + [(64,)] * (161 * (times - 1))
        print(child.forked(partial(cost_of, name, shapes)))


def cost_of(name: str, shapes: Any) -> str:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    params = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    before, start = peak(), time.process_time()
    optimizer = ss.port(getattr(torch.optim, name))(params)
    seconds = time.process_time() - start
    state = (
        sum(slot.nbytes for slots in optimizer.state.values() for slot in slots.values()) / 2**20
    )
    memory = f"{peak() - before - state:.0f} MiB beside {state:.0f} MiB of state"
    return f"{name}, {len(shapes)} tensors: {seconds:.1f} s, {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--results", type=Path, default=Path("build/porting"), help="keeps verdicts between runs"
    )
    parser.add_argument("--timm", type=Path, help="a folder that has the timm package")
    parser.add_argument("--column", choices=COLUMNS, action="append", help="only these")
    parser.add_argument("--only", action="append", help="only optimizers with this in their name")
    parser.add_argument(
        "--every",
        type=int,
        default=1,
        help="in the vendors' environments, every Nth beside torch's",
    )
    parser.add_argument("--cost", action="store_true", help="measure time and memory instead")
    parser.add_argument("--measure", choices=COLUMNS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cost or args.measure:
        return cost() if args.cost else measure(args.measure, args)
    args.results.mkdir(parents=True, exist_ok=True)
    for column in args.column or COLUMNS:
        run_in_environment(column)
    return print(*tabulate(args.results), sep="\n")


if __name__ == "__main__":
    main()
