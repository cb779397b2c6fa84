"""Port an unmodified torch optimizer, and show what that makes of it.

It lists the slots, the rewritten operations, how closely the port matched the original,
and the backends that it suits. It exits 1 if the step cannot be captured.

    samestep port torch.optim:RAdam
    samestep port my_optimizer.py:MyOptimizer --arg lr=0.1
"""

from __future__ import annotations

import argparse

from rich.table import Table
from rich.text import Text

from samestep._errors import SetupError
from samestep.cli.check import (
    add_optimizer_arguments,
    add_timeout,
    optimizer_arguments,
    show_findings,
)
from samestep.cli.output import Output
from samestep.compat_tests.checking.ports import PortReport, try_port
from samestep.processes import child

_BACKENDS = {"eager": "cpu, cuda, horovod", "xla": "xla", "cerebras": "cerebras"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="file.py:Class or module:Class")
    add_optimizer_arguments(parser)
    add_timeout(parser)


def run(args: argparse.Namespace, output: Output) -> int:
    request = args.target, optimizer_arguments(args)
    try:
        report = child.call(child.interpreter(None), args.timeout, try_port, *request)
    except child.Lost as error:
        raise SetupError(f"The port gave no verdict. {error}") from None
    output.json(report.as_json())
    show_findings(report.findings, [], output)
    if not report.backends:
        output.show(Text(f"{report.target} cannot be ported to Cerebras.", "bold red"))
        output.show(Text("Its step cannot be captured. On other backends it steps as itself."))
        return 1
    output.show(_summary(report))
    output.show(Text(f"{report.target} ports.", "bold green"))
    return 0


def _summary(report: PortReport) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    rows = {
        **{
            f"{owner} slots": ", ".join(f"{name} {kind}" for name, kind in slots.items())
            for owner, slots in report.slots.items()
        },
        "rewrites": ", ".join(report.rewrites) or "none",
        "merged branches": "\n".join(report.branches) or "none",
        "verification gap": f"{report.gap:.1e} of a step, beyond float32's rounding",
        "backends": ", ".join(map(_BACKENDS.__getitem__, report.backends)),
    }
    for name, text in rows.items():
        table.add_row(name, Text(text))
    return table
