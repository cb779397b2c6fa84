"""Train a small net on handwritten digits, on any backend.

The ranks split one global batch, so every backend and number of ranks follows the
same curve. The digits are Alpaydin and Kaynak's, from the UCI repository.
"""

from __future__ import annotations

import argparse
import dataclasses

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from samestep._errors import UsageError
from samestep.backends import registry
from samestep.backends.base import Backend
from samestep.backends.launch import launch
from samestep.cli.output import Output
from samestep.compat_tests import digits
from samestep.compat_tests.recipes import recipe, recipe_names
from samestep.compat_tests.training import Report, Settings, train

EVIDENCE = {
    "hardware": "it ran on the device named above",
    "vendor-cpu": "the vendor's real software ran, on a CPU",
    "lowered": "one step was traced and lowered, and nothing was computed",
    "emulated": "plain torch ran on a CPU, under the accelerators' rules",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = Settings()
    registry.add_arguments(parser)
    parser.add_argument(
        "--optimizer",
        default=defaults.optimizer,
        choices=recipe_names(),
        metavar="NAME",
        help="one of %(choices)s (default: %(default)s)",
    )
    for flag, default, about in [
        ("--ranks", 1, "local ranks to start"),
        ("--steps", defaults.steps, "optimizer steps"),
        ("--seed", defaults.seed, "seeds the weights and the order of batches"),
        ("--batch-size", defaults.batch_size, "rows in a global batch"),
    ]:
        parser.add_argument(
            flag, type=int, default=default, metavar="N", help=f"{about} (default: {default})"
        )


def run(args: argparse.Namespace, output: Output) -> int:
    settings = Settings(args.optimizer, args.steps, args.seed, args.batch_size)
    _check(settings, args.backend, args.ranks)
    report = launch(_train_rank, args.backend, args.ranks, (settings, not args.json))[0]
    if report is not None:  # under torchrun, only rank 0 has one
        output.json(dataclasses.asdict(report))
        output.show(_summary(report))
    return 0


def _check(settings: Settings, backend: str | None, ranks: int) -> None:
    """Refuse what cannot work before any rank starts."""
    rows = len(digits.load()[0][1])
    for flag, value, low, high in [
        ("--ranks", ranks, 1, rows),
        ("--steps", settings.steps, 1, 2**31 - 1),
        ("--seed", settings.seed, 0, 2**32 - 1),
        ("--batch-size", settings.batch_size, 1, rows),
    ]:
        if not low <= value <= high:
            raise UsageError(f"{flag} must be between {low} and {high}, not {value}.")
    recipe(settings.optimizer)
    registry.backend_class(registry.resolve_name(backend)).check_ranks(ranks)
    if settings.batch_size % ranks:
        fits = max(ranks, settings.batch_size // ranks * ranks)
        raise UsageError(
            f"A batch of {settings.batch_size} cannot be split evenly among {ranks} ranks. "
            f"Change --ranks, or pass --batch-size {fits}."
        )


def _train_rank(backend: Backend, settings: Settings, show_progress: bool) -> Report | None:
    columns = [
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[loss]}"),
    ]
    hidden = not (show_progress and backend.rank == 0 and backend.capabilities.numbers)
    with Progress(*columns, console=Console(stderr=True), disable=hidden) as progress:
        task = progress.add_task(settings.optimizer, total=settings.steps, loss="")
        report = train(
            backend,
            settings,
            lambda loss: progress.update(task, advance=1, loss=f"loss {loss:.4f}"),
        )
    return report if backend.rank == 0 else None


def _summary(report: Report) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    ranks = "1 rank" if report.ranks == 1 else f"{report.ranks} ranks"
    table.add_row("backend", f"{report.backend}, {ranks}")
    table.add_row("device", report.device)
    table.add_row("evidence", f"{report.evidence}: {EVIDENCE.get(report.evidence, 'as declared')}")
    if report.carried is not None:
        table.add_row("state", f"{len(report.carried)} tensors are carried from step to step")
    if report.losses:
        first, last, steps = report.losses[0], report.losses[-1], len(report.losses)
        table.add_row(
            "loss", f"{first:.4f} to {last:.4f}, in {steps} steps and {report.seconds:.1f} s"
        )
    if report.ranks > 1:
        table.add_row("sent", f"{report.bytes_sent:,} bytes by each rank")
    if report.accuracy is not None:
        table.add_row("accuracy", f"{report.accuracy:.1%} on the held-out digits")
    return table
