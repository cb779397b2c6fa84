"""Run a script that was written for one GPU on any backend, with no line changed.

To the script, "cuda" is the backend's device. Whatever follows SCRIPT is the script's. The exit
status is the script's too, or 1 for findings and 2 if it could not start.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
from typing import get_args

from samestep._errors import UsageError
from samestep.backends import registry
from samestep.cli.output import EVIDENCE, Output
from samestep.scripts.interpreter import SignalExit
from samestep.scripts.job import Reduction, ScriptJob, ScriptResult
from samestep.scripts.launching import run_script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or the script's own flags could be ambiguous
    parser.usage = "samestep run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    registry.add_arguments(parser)
    parser.add_argument(
        "--ranks", type=int, default=1, metavar="N", help="share each batch among N local ranks"
    )
    parser.add_argument(
        "--reduction",
        choices=get_args(Reduction),
        help="on several ranks, how the loss combines the examples (default: an audited mean)",
    )
    parser.add_argument(
        "--accumulation-steps",
        type=int,
        default=1,
        metavar="N",
        help="on Cerebras and strict, that the script updates once in N batches",
    )
    parser.add_argument("-m", action="store_true", dest="is_module", help="SCRIPT is a module")
    parser.add_argument(
        "argv", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a file, and then its arguments"
    )


def run(args: argparse.Namespace, output: Output) -> int:
    argv = args.argv[args.argv[:1] == ["--"] :]
    if not argv:
        raise UsageError("Name a script, as in `samestep run --backend xla train.py`.")
    if min(args.ranks, args.accumulation_steps) < 1:
        raise UsageError("--ranks and --accumulation-steps must be 1 or more.")
    backend, ending = registry.resolve_name(args.backend), SignalExit()
    job = ScriptJob(
        tuple(argv), backend, args.is_module, args.ranks, args.reduction, args.accumulation_steps
    )
    # In a process of its own, not even the script's exit handlers can print into the JSON.
    result = run_script(job, here=not output.as_json)
    findings = [dataclasses.asdict(found) | {"code": found.code} for found in result.findings]
    about = {"script": argv[0], "backend": backend, "ranks": job.ranks}
    output.json(about | dataclasses.asdict(result) | {"findings": findings})
    sys.stdout.flush()
    for line in _verdict(job, result):
        print(line, file=sys.stderr)
    return ending.code_for(result.status)


def _verdict(job: ScriptJob, result: ScriptResult) -> list[str]:
    """Nothing, where the script itself is the point and has run."""
    lines = [
        f"{loop['file']}:{loop['line']}: this loop lowers, and carries {loop['carried']} tensors."
        for loop in result.lowered
    ]
    if count := len(result.findings):
        summary = f"{count} finding{'s' * (count > 1)} on the {job.backend} backend."
        return [*lines, *map(str, result.findings), f"samestep run: {summary}"]
    is_judge = result.evidence in ("emulated", "lowered")
    if (
        result.status == 0
        and is_judge
        and not registry.backend_class(job.backend).capabilities.eager
    ):
        summary = f"no findings in {result.updates} update{'s' * (result.updates != 1)}"
        is_idle = result.evidence == "lowered" and not result.lowered
        evidence = (
            "NO loop was reached, so none was lowered" if is_idle else EVIDENCE[result.evidence]
        )
        lines.append(f"samestep run: {summary}; {evidence}.")
    return lines
