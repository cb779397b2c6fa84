"""Find what will not port in any torch optimizer.

It trains a small net for 12 steps, and lists each host read, value-dependent shape,
late or frozen piece of state and unsupported operation, with its line and a fix.

    samestep check my_optimizer.py:MyOptimizer --arg lr=0.1
    samestep check torch.optim:AdamW --backend xla
"""

from __future__ import annotations

import argparse
import ast
import math
import os
from typing import Any

from rich.padding import Padding
from rich.text import Text

from samestep._errors import SetupError, UsageError
from samestep.backends.registry import resolve_name
from samestep.cli.output import Output
from samestep.compat_tests.checking.optimizers import check_optimizer
from samestep.processes import child
from samestep.quirks.findings import VENDORS, Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="file.py:Name or module:Name: a class, or a function that makes an optimizer",
    )
    add_optimizer_arguments(parser)
    parser.add_argument(
        "--backend",
        default="strict",
        metavar="NAME",
        help="the judge: strict (the default), xla or cerebras:validate",
    )
    parser.add_argument(
        "--vendor", choices=VENDORS, help="on strict, apply only this vendor's rules"
    )
    parser.add_argument("--python", metavar="PATH", help="the interpreter that has the backend")
    add_timeout(parser)


def add_optimizer_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--arg`, which `optimizer_arguments` reads."""
    parser.add_argument(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument of the optimizer, as a Python literal or plain text; may be repeated",
    )


def optimizer_arguments(args: argparse.Namespace) -> dict[str, Any]:
    return dict(map(_argument, args.arg))


def add_timeout(parser: argparse.ArgumentParser) -> None:
    """Add `--timeout`, for a command that runs backends in processes of their own."""

    def seconds(text: str) -> float:
        if not 0 < float(text) < math.inf:
            raise ValueError(text)
        return float(text)

    parser.add_argument(
        "--timeout",
        type=seconds,
        default=600.0,
        metavar="SECONDS",
        help="how long a backend may take (default: 600)",
    )


def run(args: argparse.Namespace, output: Output) -> int:
    arguments = optimizer_arguments(args)
    request = args.target, arguments, resolve_name(args.backend), args.vendor or VENDORS
    try:
        report = child.call(child.interpreter(args.python), args.timeout, check_optimizer, *request)
    except child.Lost as error:
        raise SetupError(f"The check on {args.backend} gave no verdict. {error}") from None
    output.json(report.as_json())
    show_findings(report.findings, [*report.notes, *report.advice], output)
    output.show(Text(report.verdict, "bold green" if report else "bold red"), soft_wrap=True)
    return 0 if report else 1


def show_findings(findings: list[Finding], notes: list[str], output: Output) -> None:
    """Print each finding under a heading that editors and terminals can follow."""
    for finding in findings:
        inside = finding.file.startswith(os.getcwd() + os.sep)
        file = os.path.relpath(finding.file) if inside else finding.file
        heading = Text.assemble(
            (f"{file}:{finding.line}: ", "bold"),
            (finding.kind, "bold red"),
            f" ({', '.join(finding.vendors)})",
        )
        output.show(heading, soft_wrap=True)
        fix = Text.assemble(("Fix: ", "green"), finding.fix)
        for line in filter(None, [Text(finding.code, "cyan"), Text(finding.reason), fix]):
            output.show(Padding(line, (0, 0, 0, 4), expand=False))
        output.show()
    for note in notes:
        output.show(Text(note))


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise UsageError(f"--arg takes NAME=VALUE, such as lr=0.1, not {text!r}.")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value
