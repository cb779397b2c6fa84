"""The `samestep` command. Exit 0 is a pass, 1 a finding, and 2 a usage or set-up error."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from samestep._errors import CollectiveError, SetupError, UsageError
from samestep._version import __version__
from samestep.cli import backends, check, compare, conform, convert, inspect, port, run, train
from samestep.cli.output import Output
from samestep.quirks.findings import PortabilityError

__all__ = ["main"]

_COMMANDS = {
    "run": run,
    "train": train,
    "backends": backends,
    "conform": conform,
    "check": check,
    "port": port,
    "compare": compare,
    "convert": convert,
    "inspect": inspect,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "samestep",
        description="Take the same optimizer step on every accelerator, and prove it on a laptop.",
        epilog="Exit status: 0 for a pass, 1 for a finding, 2 for a usage or set-up error.",
    )
    parser.add_argument("--version", action="version", version=f"samestep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        about = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=about.partition("\n")[0],
            description=about,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.add_argument(
            "--json", action="store_true", help="print one JSON object, and nothing else, on stdout"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    # argparse cannot take a script's arguments after options that follow its name.
    end = argv.index("--") if argv[:1] == ["compare"] and "--" in argv else len(argv)
    args = _parser().parse_args(argv[:end], argparse.Namespace(passed_on=argv[end + 1 :]))
    with Output(as_json=args.json) as output:
        try:
            return int(_COMMANDS[args.command].run(args, output))
        except (SetupError, UsageError, CollectiveError, PortabilityError) as error:
            print(f"samestep {args.command}: {error}", file=sys.stderr)
            output.json({"error": str(error)})
            return 1 if isinstance(error, CollectiveError | PortabilityError) else 2
        except KeyboardInterrupt:
            print(f"samestep {args.command}: interrupted", file=sys.stderr)
            return 130
