"""How our optimizers' cost compares with torch's own, as ratios of interleaved medians."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

import samestep as ss
from benchmarks import footprint, shapes, training_step
from benchmarks.timing import race

SGD = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4}
MODELS = {
    "ResNet-50": (shapes.resnet50(), 41),
    "GPT-2 small": (shapes.gpt2_small(), 15),
    "500 small tensors": (shapes.small_tensors(), 201),
}


@dataclass
class Row:
    """One comparison. `target` is the highest ratio that we accept, if there is one."""

    case: str
    against: str
    ratio: float
    target: float | None = None
    note: str = ""


def versus(
    backend: ss.Backend, model: str, against: str, **makers: Callable[..., Callable[[], object]]
) -> Iterator[Row]:
    """Race steps on one model's shapes. The first of `makers` is the baseline."""
    sizes, rounds = MODELS[model]
    steps = {
        name: make(shapes.make_parameters(sizes, backend.device)) for name, make in makers.items()
    }
    (_, baseline), *others = race(steps, rounds).items()
    for name, seconds in others:
        yield Row(f"{name}, {model}", against, seconds / baseline, note=f"{seconds * 1e3:.1f} ms")


def stepping(
    optimizer: Callable[..., torch.optim.Optimizer], **options: object
) -> Callable[..., Callable[[], object]]:
    return lambda params: optimizer(params, **options).step


def streaming(slots: int) -> Callable[..., Callable[[], object]]:
    """As many reads and writes as a step with so many slots makes, and no arithmetic."""

    def make(params: list[torch.Tensor]) -> Callable[[], object]:
        flat = torch.cat([param.detach().ravel() for param in params])
        grad, state = flat.clone(), flat.repeat(slots)
        return lambda: (flat.add_(grad), state.neg_())

    return make


def aiming(target: float, rows: Iterator[Row]) -> Iterator[Row]:
    for row in rows:
        row.target = None if row.case.startswith("bandwidth") else target
        yield row


def fused(backend: ss.Backend) -> Iterator[Row]:
    for model in MODELS:
        small = "small tensors" in model
        for name, options, slots in [("SGD", SGD, 1), ("AdamW", {}, 2)]:
            makers = {
                "torch": stepping(getattr(torch.optim, name), fused=True, **options),
                name: stepping(getattr(ss, name), fused=True, **options),
            }
            if model == "ResNet-50":
                makers["bandwidth floor"] = streaming(slots)
            rows = versus(backend, model, f"torch's fused {name}", **makers)
            yield from aiming(0.5 if small else 1.05, rows)


def others(backend: ss.Backend) -> Iterator[Row]:
    theirs = stepping(torch.optim.SGD, fused=True, **SGD)
    for name, target in [("SignSGD", 1.1), ("LARS", 1.5), ("DGCSGD", 4)]:
        ours = {name: stepping(getattr(ss, name), fused=True, **SGD)}
        yield from aiming(
            target, versus(backend, "ResNet-50", "torch's fused SGD", torch=theirs, **ours)
        )


def unfused(backend: ss.Backend) -> Iterator[Row]:
    for model in ("ResNet-50", "500 small tensors"):
        for name, options in [("SGD", SGD), ("AdamW", {})]:
            makers = {
                "torch": stepping(getattr(torch.optim, name), **options),
                f"{name}(fused=False)": stepping(getattr(ss, name), fused=False, **options),
            }
            yield from aiming(1.25, versus(backend, model, f"torch's default {name}", **makers))


def scaling(backend: ss.Backend) -> Iterator[Row]:
    for case, few, many in [
        ("entries", [(1 << 20,)] * 16, [(10 << 20,)] * 16),
        ("tensors", shapes.small_tensors(1000), shapes.small_tensors(10_000)),
    ]:
        make = partial(ss.SGD, fused=True, **SGD)
        few_step, many_step = (
            make(shapes.make_parameters(s, backend.device)).step for s in (few, many)
        )
        times = race({"few": few_step, "many": many_step}, 15)
        yield Row(f"SGD, ten times the {case}", "a tenth", times["many"] / times["few"], 11)


def memory(backend: ss.Backend) -> Iterator[Row]:
    for name, is_fused in [("AdamW", True), ("AdamW", False), ("LARS", True), ("DGCSGD", True)]:
        share = footprint.in_new_process("peak_memory", backend.name, name, is_fused)
        yield Row(f"extra memory, {name}(fused={is_fused}), ResNet-50", "the weights", share, 0.1)


def first_step(backend: ss.Backend) -> Iterator[Row]:
    cold, cached = footprint.first_steps(backend.name)
    yield Row(
        "first AdamW step, cached",
        "a cold one",
        cached / cold,
        note=f"{cached:.1f} s, {cold:.1f} s",
    )


def training(backend: ss.Backend) -> Iterator[Row]:
    if backend.capabilities.eager:
        runs = [(backend.name, 2, "DDP"), ("horovod", 2, "hvd.DistributedOptimizer")]
    else:
        runs = [(backend.name, 1, "torch.optim on XLA")]
    for name, ranks, against in runs:
        try:
            times = ss.launch(training_step.against_native, name, ranks)[0]
        except ss.SetupError as error:
            Console(stderr=True).print(f"Left out {against}: {error}")
            continue
        note = f"{times['ours'] * 1e3:.1f} ms"
        yield Row(
            f"training step, {name}, {ranks} rank(s)",
            against,
            times["ours"] / times["native"],
            1.05,
            note,
        )


def heavyball(backend: ss.Backend) -> Iterator[Row]:
    import heavyball as library

    def make(params: list[torch.Tensor]) -> Callable[[], object]:
        optimizer, grads = library.AdamW(params, weight_decay=0.01), [p.grad for p in params]

        def step() -> None:
            for param, grad in zip(params, grads, strict=True):  # its step takes them away
                param.grad = grad
            optimizer.step()

        return step

    makers = {"torch": stepping(torch.optim.AdamW, fused=True), "HeavyBall's AdamW": make}
    yield from versus(backend, "ResNet-50", "torch's fused AdamW", **makers)


# HeavyBall comes last, since it changes torch's global settings.
SECTIONS = {
    f.__name__: f
    for f in (fused, others, unfused, scaling, memory, first_step, training, heavyball)
}


def show(rows: list[Row], title: str) -> None:
    table = Table("case", "against", "ratio", "target", "", "time", title=title)
    for row in rows:
        verdict = "" if row.target is None else "met" if row.ratio <= row.target else "[red]missed"
        table.add_row(
            row.case, row.against, f"{row.ratio:.2f}", f"{row.target or ''}", verdict, row.note
        )
    Console(width=120).print(table)


def chart(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    rows = [row for row in reversed(rows) if row.against.startswith(("torch", "DDP", "hvd"))]
    figure, axes = plt.subplots(figsize=(9, 0.28 * len(rows) + 1), layout="constrained")
    labels = [f"{row.case} / {row.against}" for row in rows]
    colors = [
        "#999" if r.target is None else "#2a7" if r.ratio <= r.target else "#d73" for r in rows
    ]
    axes.barh(labels, [row.ratio for row in rows], color=colors)
    for row, label in zip(rows, labels, strict=True):
        axes.text(max(row.ratio, row.target or 0) + 0.08, label, f"{row.ratio:.2f}", va="center")
    aimed = [(row.target, label) for row, label in zip(rows, labels, strict=True) if row.target]
    axes.scatter(*zip(*aimed, strict=True), marker="|", color="black", label="target", zorder=3)
    axes.set(xlabel="time, as a multiple of the baseline's")
    axes.margins(x=0.15, y=0.01)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    ss.add_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--json", type=Path, help="write the rows here")
    parser.add_argument("--chart", type=Path, help="draw the rows here")
    args = parser.parse_args()
    backend = ss.get_backend(args.backend)
    # Where a compiler fuses the whole step, only a whole step can be compared.
    sections = args.only if backend.capabilities.eager else ["training"]
    rows = [row for name in sections for row in SECTIONS[name](backend)]
    threads = torch.get_num_threads()
    show(rows, f"{backend.device_name}, {threads} threads, torch {torch.__version__}")
    if args.json:
        args.json.write_text(json.dumps([asdict(row) for row in rows], indent=1))
    if args.chart:
        chart(rows, args.chart)


if __name__ == "__main__":
    main()
