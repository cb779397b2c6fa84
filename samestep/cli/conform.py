"""Run the conformance suite on a backend, with every registered optimizer.

It prints a matrix of optimizer by check, and exits 1 if any cell failed.
With --operations, it judges the backend on PyTorch's own operator samples instead.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from samestep._errors import UsageError
from samestep.backends import registry
from samestep.cli import operations
from samestep.cli.output import EVIDENCE, Output, label_table
from samestep.compat_tests.operations.census import take_census
from samestep.compat_tests.runner import reports
from samestep.compat_tests.runner.conformance import run_suite
from samestep.compat_tests.runner.results import Results
from samestep.compat_tests.workloads.allowances import default_timeout
from samestep.compat_tests.workloads.recipes import recipe, recipe_names

_COLOURS = {
    "pass": "green",
    "fail": "bold red",
    "xfail": "yellow",
    "self": "cyan",
    "lowers": "cyan",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    registry.add_arguments(parser)
    add = parser.add_argument
    add("--ranks", type=int, default=1, metavar="N", help="local ranks to start (default: 1)")
    add(
        "--optimizer",
        action="append",
        default=[],
        metavar="NAME",
        help=f"only this row, one of {', '.join(recipe_names())}, or a class to port, as "
        "module:Class or file.py:Class; may be repeated",
    )
    add("-k", default="", metavar="EXPR", help="only tests that match, as in 'reference and lars'")
    add("--fused", action="store_true", help="build every optimizer with fused=True")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="when a check counts as hung (default: 120, 600 with --fused, 10800 on a wafer)",
    )
    add(
        "--operations",
        nargs="*",
        metavar="NAME",
        help="judge operators instead: these, by name or glob, or 'common' for those that models "
        "use (default: all)",
    )
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="chooses the operators' samples (default: 0)",
    )
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")
    add("--markdown", type=Path, metavar="FILE", help="also write Markdown")


def run(args: argparse.Namespace, output: Output) -> int:
    _check(args)
    backend = registry.resolve_name(args.backend)
    console = Console(stderr=True)
    columns = [*Progress.get_default_columns()[:2], MofNCompleteColumn()]
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar, _tidying_up_on_sigterm():
        task = bar.add_task("conform", total=None)
        timeout = args.timeout or default_timeout(backend, args.fused)

        def advance(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        if args.operations is not None:
            patterns = args.operations or ["*"]
            census = take_census(
                backend, patterns, seed=args.seed, timeout=timeout, on_progress=advance
            )
            bar.stop()
            output.json(census.as_json())
            operations.show(census, output)
            return 0 if census.passed else 1
        results = run_suite(
            backend,
            args.ranks,
            optimizers=args.optimizer,
            keywords=args.k,
            fused=args.fused,
            timeout=timeout,
            on_progress=advance,
        )
    output.json(results.as_json())
    _show(results, output)
    for path, render in [(args.junit, reports.junit), (args.markdown, reports.markdown)]:
        try:
            if path is not None:
                path.write_text(render(results), encoding="utf-8", errors="replace")
        except OSError as error:
            raise UsageError(f"{path} cannot be written: {error.strerror}.") from error
    return 0 if results.passed else 1


@contextlib.contextmanager
def _tidying_up_on_sigterm() -> Iterator[None]:
    """Leave no temporary folder behind when a CI job is cancelled."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def _check(args: argparse.Namespace) -> None:
    """Refuse what cannot work before minutes have been spent."""
    if args.ranks < 1:
        raise UsageError(f"--ranks must be 1 or more, not {args.ranks}.")
    if args.timeout is not None and not 0 < args.timeout <= 86400:
        raise UsageError(f"--timeout must be above 0 and at most 86400, not {args.timeout:g}.")
    of_the_suite = args.ranks > 1, args.optimizer, args.k, args.fused, args.junit, args.markdown
    if args.operations is not None and any(of_the_suite):
        raise UsageError("--operations goes only with --backend, --seed, --timeout and --json.")
    if not 0 <= args.seed < 2**32:
        raise UsageError(f"--seed must be between 0 and {2**32 - 1}, not {args.seed}.")
    for name in args.optimizer:
        recipe(name)
    for path in filter(None, [args.junit, args.markdown]):
        writable = os.access(path if path.exists() else path.parent, os.W_OK)
        if path.is_dir() or not path.parent.is_dir() or not writable:
            raise UsageError(f"{path} cannot be written. Name a file in a folder that exists.")
    if args.junit and args.markdown and args.junit.resolve() == args.markdown.resolve():
        raise UsageError("--junit and --markdown name the same file. Give each its own.")


def _show(results: Results, output: Output) -> None:
    facts = reports.facts(results)
    if results.evidence in EVIDENCE:
        facts["evidence"] += f": {EVIDENCE[results.evidence]}"
    output.show(label_table(facts))
    for rows in reports.tables(results):
        for heading, *body in _fitted(rows, shutil.get_terminal_size().columns):
            table = Table(*heading, box=None, pad_edge=False)
            for row in body:
                table.add_row(*(Text(cell, _COLOURS.get(cell.rstrip("*"), "")) for cell in row))
            output.show("", table)
    output.show()
    for line in reports.legend(results):
        output.show(Text(line))
    for heading_line, test in reports.problems(results):
        output.show(Text.assemble((test.status, _COLOURS[test.status]), f" {heading_line}"))
        output.show(Padding(Text(test.message), (0, 0, 1, 2), expand=False))
    if not results.passed:
        output.show("--json and --junit give the tracebacks.")
    output.show(Text(reports.tally(results), _COLOURS["pass" if results.passed else "fail"]))


def _fitted(rows: list[list[str]], width: int) -> Iterator[list[list[str]]]:
    """Split a table by columns into as few as fit, each with the rows' names."""
    names, *widths = (max(map(len, column)) + 2 for column in zip(*rows, strict=True))
    for parts in range(1, len(widths) + 1):
        size = math.ceil(len(widths) / parts)
        starts = range(0, len(widths), size)
        if all(names + sum(widths[start : start + size]) <= width for start in starts):
            break
    for start in starts:
        yield [[name, *cells[start : start + size]] for name, *cells in rows]
