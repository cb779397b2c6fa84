"""Convert a checkpoint between samestep, torch and Cerebras.

It reads torch.save, xm.save and safetensors files, Cerebras's HDF5, and the checkpoints of
torch.distributed.checkpoint, Lightning, Trainer, Accelerate and PEFT. It names whatever it does not
keep. It needs no vendor's package, and runs no pickled code.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from samestep._errors import UsageError
from samestep.checkpoint.convert.conversion import FORMATS, convert
from samestep.checkpoint.format.reading import is_checkpoint
from samestep.cli.inspect import add_parts, add_row, describe
from samestep.cli.output import Output, label_table

_SUFFIXES = {"torch": (".pt", ".pth", ".bin", ".ckpt"), "cerebras": (".mdl", ".h5", ".hdf5")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="a checkpoint's file or folder")
    parser.add_argument("target", type=Path, help="where to write")
    usual = "; ".join(f"{name} for {' '.join(suffixes)}" for name, suffixes in _SUFFIXES.items())
    parser.add_argument(
        "--to", choices=FORMATS, help=f"the target's format (default: {usual}; else samestep)"
    )


def run(args: argparse.Namespace, output: Output) -> int:
    by_suffix = (name for name, suffixes in _SUFFIXES.items() if args.target.suffix in suffixes)
    to = args.to or next(by_suffix, "samestep")
    if to == "samestep" and is_checkpoint(args.source):
        raise UsageError(
            f"{args.source} is a samestep checkpoint already. Pass --to torch or --to cerebras."
        )
    contents = convert(args.source, args.target, to)
    parts = {name: describe(saved) for name, saved in contents.parts.items()}
    read = {"source": str(args.source), "from": contents.format}
    wrote = {"target": str(args.target), "to": to}
    output.json({**read, **wrote, "parts": parts, "notes": contents.notes})
    table = label_table()
    add_row(table, "read", f"{args.source} ({contents.format})")
    add_row(table, "wrote", f"{args.target} ({to})")
    add_parts(table, parts, contents.notes)
    output.show(table)
    return 0
