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
from samestep.cli import check
from samestep.cli.output import Output, label_table
from samestep.compat_tests.checking.ports import PortReport, try_port
from samestep.processes import child

_BACKENDS = {"eager": "cpu, cuda, horovod", "xla": "xla", "cerebras": "cerebras"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="file.py:Class or module:Class")
    check.add_optimizer_arguments(parser)
    check.add_timeout(parser)


def run(args: argparse.Namespace, output: Output) -> int:
    request = args.target, check.optimizer_arguments(args)
    try:
        report = child.call(child.interpreter(None), args.timeout, try_port, *request)
    except child.Lost as error:
        raise SetupError(f"The port gave no verdict. {error}") from None
    output.json(report.as_json())
    check.show_findings(report.findings, [], output)
    if not report.backends:
        output.show(Text(f"{report.target} cannot be ported to Cerebras.", "bold red"))
        output.show(Text("The step cannot be captured. On other backends it runs unchanged."))
        return 1
    output.show(_summary(report))
    output.show(Text(f"{report.target} ports.", "bold green"))
    return 0


def _summary(report: PortReport) -> Table:
    rows = {
        f"{owner} slots": ", ".join(f"{name} {layout}" for name, layout in slots.items())
        for owner, slots in report.slots.items()
    }
    rows |= {
        "rewrites": ", ".join(report.rewrites) or "none",
        "merged branches": "\n".join(report.branches) or "none",
        "verification gap": f"{report.gap:.1e} of a step, beyond float32's rounding",
        "backends": ", ".join(map(_BACKENDS.__getitem__, report.backends)),
    }
    return label_table(rows)
