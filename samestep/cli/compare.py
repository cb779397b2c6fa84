"""Train one model on several backends, and find where they first differ.

Every backend starts from the same weights and batches. After each step its loss,
gradients, optimizer state, weights and buffers are compared with the first backend's.
strict, xla and cerebras:validate also report what in the step will not port.

    samestep compare --backends cpu,strict
    samestep compare job.py:factory --backends cpu,xla --python xla=~/xla/bin/python

The factory takes no arguments, and returns (model, make_optimizer, loader) or
(model, make_optimizer, loader, loss). make_optimizer takes (model, backend). The loss
takes (model, batch), and by default is the cross-entropy on (inputs, labels).
"""

from __future__ import annotations

import argparse
import math

from rich.table import Table
from rich.text import Text

from samestep._errors import UsageError
from samestep.backends.registry import resolve_name
from samestep.cli.check import add_timeout, show_findings
from samestep.cli.gap_plot import plot
from samestep.cli.output import Output
from samestep.compat_tests.checking.report import report_as_json
from samestep.compat_tests.comparing import BackendOutcome, compare
from samestep.processes.child import interpreter

_GOOD = ("reference", "agrees", "lowers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory",
        nargs="?",
        metavar="FACTORY",
        help="file.py:name or module:name (default: a small net on the digits, with SGD)",
    )
    parser.add_argument(
        "--backends",
        default="cpu,strict",
        metavar="A,B",
        help="the reference, then the others (default: %(default)s)",
    )
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        metavar="BACKEND=PATH",
        help="a backend's interpreter; `cerebras` stands for all its modes; may be repeated",
    )
    parser.add_argument("--steps", type=int, default=20, metavar="N", help="(default: 20)")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-4,
        metavar="GAP",
        help="for max|a - reference| / (max|reference| + 0.01), in any tensor (default: 1e-4)",
    )
    add_timeout(parser)


def run(args: argparse.Namespace, output: Output) -> int:
    backends = [name.strip() for name in args.backends.split(",") if name.strip()]
    pythons = _pythons(args.python, backends)
    _check(args, backends, pythons)
    outcomes = compare(args.factory, backends, pythons, args.steps, args.tolerance, args.timeout)
    bad = {outcome.status for outcome in outcomes}.difference(_GOOD)
    summary = {"passed": not bad, "steps": args.steps, "tolerance": args.tolerance}
    output.json(summary | {"backends": list(map(report_as_json, outcomes))})
    for outcome in outcomes:
        if outcome.findings or outcome.notes:
            output.show(Text(f"On {outcome.backend}:", "bold underline"))
            show_findings(outcome.findings, outcome.notes, output)
    if gaps := {outcome.backend: outcome.gaps for outcome in outcomes if outcome.gaps}:
        output.show(plot(gaps, args.tolerance), "", sep="\n", soft_wrap=True)
    output.show(_table(outcomes))
    return 0 if not bad else 2 if bad == {"unavailable"} else 1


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


def _check(args: argparse.Namespace, backends: list[str], pythons: dict[str, str]) -> None:
    if not backends:
        raise UsageError("--backends must name some, such as cpu,xla.")
    for name in backends:
        if name not in pythons:  # another environment may have backends that this one lacks
            resolve_name(name)
    if args.steps < 1:
        raise UsageError(f"--steps must be 1 or more, not {args.steps}.")
    if not 0 <= args.tolerance < math.inf:
        raise UsageError(f"--tolerance must be a number from 0 up, not {args.tolerance}.")


def _table(outcomes: list[BackendOutcome]) -> Table:
    table = Table("backend", "evidence", "result", "", box=None, pad_edge=False)
    table.columns[-1].overflow = "fold"
    for outcome in outcomes:
        status = Text(outcome.status, "green" if outcome.status in _GOOD else "bold red")
        table.add_row(outcome.backend, outcome.evidence, status, Text(_details(outcome)))
    return table


def _details(outcome: BackendOutcome) -> str:
    details = [outcome.error] if outcome.error else []
    if first := outcome.first_difference:
        details.append(f"first at step {first.step}, in {first.tensor}, by {first.gap:.1e}")
    elif outcome.gaps:
        details.append(f"largest gap {max(outcome.gaps):.1e}")
    if outcome.findings:
        details.append(f"{len(outcome.findings)} listed above")
    if outcome.mends:
        details.append(f"mended: {', '.join(outcome.mends)}")
    return "; ".join(details)
