"""Train one model on several backends, and name the operation that makes them differ.

Every backend gets the same weights, batches and random numbers. It agrees with the first if it
stays as close as rounding alone would. strict, xla and cerebras:validate also report what in
the step will not port.

    samestep compare train.py --backends cpu,xla --report report.html -- --epochs 1
    samestep compare job.py:factory --backends cpu,xla --python xla=~/xla/bin/python

A script is run as by `samestep run`, and whatever follows `--` is its own. A factory takes no
arguments, and returns (model, make_optimizer, loader) or (model, make_optimizer, loader, loss).
make_optimizer takes (model, backend). The loss takes (model, batch), and by default is the
cross-entropy on (inputs, labels).
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import linecache
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBars
from rich.table import Table
from rich.text import Text

from samestep._errors import UsageError
from samestep.backends.registry import resolve_name
from samestep.cli.check import add_timeout, show_findings
from samestep.cli.gap_plot import plot
from samestep.cli.output import Output
from samestep.compat_tests.checking.report import report_as_json
from samestep.compat_tests.comparing import page
from samestep.compat_tests.comparing.comparison import compare
from samestep.compat_tests.comparing.results import BackendOutcome, Culprit
from samestep.compat_tests.comparing.runs import ComparisonOptions, Progress
from samestep.compat_tests.comparing.wording import describe, details
from samestep.processes.child import interpreter
from samestep.scripts.interpreter import require_script
from samestep.scripts.job import ScriptJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.usage = "samestep compare [SCRIPT | FACTORY] [options] [-- ARGS ...]"
    add(
        "factory",
        nargs="?",
        metavar="FACTORY",
        help="a script, or a factory as file.py:name or module:name (default: a small net)",
    )
    add("-m", action="store_true", dest="is_module", help="SCRIPT is a module")
    add("--backends", metavar="A,B", help="the reference, then the others (default: cpu,strict)")
    add(
        "--python",
        action="append",
        default=[],
        metavar="BACKEND=PATH",
        help="a backend's interpreter; `cerebras` stands for all its modes; may be repeated",
    )
    add("--steps", type=int, default=20, metavar="N", help="(default: 20)")
    add(
        "--tolerance",
        type=float,
        metavar="GAP",
        help="for rms(a - reference) / (rms(reference) + 0.01), in place of the job's own rounding",
    )
    add("--ranks", type=int, default=1, metavar="N", help="also judge collectives, on N ranks")
    add("--report", type=Path, metavar="FILE.html", help="write the curves and the culprit")
    add("--repro", type=Path, metavar="FILE.py", help="write a program that shows the fault")
    machines = parser.add_mutually_exclusive_group().add_argument
    machines("--record", type=Path, metavar="FOLDER", help="store the reference's run")
    machines("--against", type=Path, metavar="FOLDER", help="take a stored run as the reference")
    add_timeout(parser)


def run(args: argparse.Namespace, output: Output) -> int:
    options = _options(args)
    with _progress() as progress:
        outcomes = compare(options, progress)
    bad = {outcome.status for outcome in outcomes if not outcome.is_good}
    summary = {"passed": not bad, "steps": args.steps, "tolerance": args.tolerance}
    output.json(summary | {"backends": list(map(report_as_json, outcomes))})
    for outcome in outcomes:
        if outcome.findings or outcome.notes:
            output.show(Text(f"On {outcome.backend}:", "bold underline"))
            show_findings(outcome.findings, outcome.notes, output)
    if shares := {outcome.backend: outcome.shares for outcome in outcomes if outcome.shares}:
        output.show(plot(shares), "", sep="\n", soft_wrap=True)
    output.show(_table(outcomes))
    for culprit in filter(None, (outcome.culprit for outcome in outcomes)):
        output.show("", _culprit(culprit), sep="\n", soft_wrap=True)
    if args.repro and not any(o.culprit and o.culprit.is_one_call for o in outcomes):
        output.show(Text(f"No single call is at fault, so {args.repro} was not written."))
    if args.report:
        args.report.write_text(
            page.render(args.factory or "the digits", outcomes), "utf-8", "replace"
        )
    return 0 if not bad else 2 if bad == {"unavailable"} else 1


def _options(args: argparse.Namespace) -> ComparisonOptions:
    if args.backends is None and (args.record or args.against):
        raise UsageError("Name this machine's backend, as in --backends xla.")
    given = "cpu,strict" if args.backends is None else args.backends
    if not (backends := [name.strip() for name in given.split(",") if name.strip()]):
        raise UsageError("--backends must name some, such as cpu,xla.")
    pythons = _pythons(args.python, backends)
    for name in backends:
        if name not in pythons:  # another environment may have backends that this one lacks
            resolve_name(name)
    if min(args.steps, args.ranks) < 1:
        raise UsageError("--steps and --ranks must be 1 or more.")
    if args.tolerance is not None and not 0 <= args.tolerance < math.inf:
        raise UsageError(f"--tolerance must be a number from 0 up, not {args.tolerance}.")
    _check_paths(args)
    files = args.record, args.against, args.repro
    record, against, repro = (path and path.absolute() for path in files)
    numbers = args.steps, args.timeout, pythons, args.tolerance, args.ranks
    return ComparisonOptions(_job(args), backends, *numbers, record, against, repro)


def _job(args: argparse.Namespace) -> ScriptJob | str | None:
    name: str | None = args.factory
    if name is None or (":" in name and not os.path.exists(name)):
        if args.passed_on:
            raise UsageError("Only a script takes arguments after --. A factory takes none.")
        return name
    if args.ranks > 1:
        raise UsageError(
            "--ranks needs a factory. For a script, `samestep run --ranks` has an audit."
        )
    require_script(job := ScriptJob((name, *args.passed_on), "cpu", args.is_module))
    return job


def _check_paths(args: argparse.Namespace) -> None:
    """Before the runs, which may take long."""
    source = args.factory and Path(
        args.factory if os.path.exists(args.factory) else args.factory.rpartition(":")[0]
    )
    for path in filter(None, (args.report, args.repro)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise UsageError(f"{path} cannot be written. Name a file in a folder that exists.")
        if source and path.resolve() == source.resolve():
            raise UsageError(f"{path} is the job itself. Name another file to write.")
    if (
        args.record
        and args.record.exists()
        and (args.record.is_file() or any(args.record.iterdir()))
    ):
        raise UsageError(f"{args.record} is in use. Record into a new or an empty folder.")


def _pythons(pairs: list[str], backends: list[str]) -> dict[str, str]:
    pythons = {}
    for pair in pairs:
        name, equals, path = pair.partition("=")
        if not equals:
            raise UsageError(f"--python takes BACKEND=PATH, such as xla=bin/python, not {pair!r}.")
        if not any(name in (backend, backend.partition(":")[0]) for backend in backends):
            raise UsageError(f"--python names {name}, which is not among --backends.")
        pythons[name] = interpreter(path)
    return pythons


@contextlib.contextmanager
def _progress() -> Iterator[Progress]:
    """A bar for each run, on a terminal."""
    console, label = Console(stderr=True), TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with ProgressBars(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:

        def start(purpose: str, steps: int) -> Callable[[], None]:
            return functools.partial(bars.advance, bars.add_task(purpose, total=steps))

        yield start


def _table(outcomes: list[BackendOutcome]) -> Table:
    table = Table("backend", "evidence", "result", "", box=None, pad_edge=False)
    table.columns[-1].overflow = "fold"
    for outcome in outcomes:
        status = Text(outcome.status, "green" if outcome.is_good else "bold red")
        table.add_row(Text(outcome.backend), outcome.evidence, status, Text(details(outcome)))
    return table


def _culprit(culprit: Culprit) -> Text:
    what, *more = describe(culprit)
    text = Text().append(what, "bold")
    if culprit.file is not None:
        code = linecache.getline(culprit.file, culprit.line or 0).strip()
        text.append(f"\n{culprit.file}:{culprit.line}\n").append(f"    {code}", "cyan")
    return text.append("".join(f"\n{line}" for line in more))
