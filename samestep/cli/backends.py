"""List the backends: what is usable here, and what would fix the rest."""

from __future__ import annotations

import argparse
import dataclasses

from rich.table import Table
from rich.text import Text

from samestep.cli.output import Output
from samestep.processes.availability import Availability, probe_backends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no arguments of its own."""


def run(args: argparse.Namespace, output: Output) -> int:
    found = probe_backends()
    output.json({"backends": [dataclasses.asdict(backend) for backend in found]})
    table = Table("backend", "usable", "evidence", "details", box=None, padding=(0, 2, 1, 0))
    for backend in found:
        usable = "[green]yes" if backend.usable else "[red]no"
        table.add_row(backend.name, usable, backend.evidence, Text(_details(backend)))
    output.show(table)
    return 0


def _details(backend: Availability) -> str:
    if not backend.usable:
        return backend.reason or ""
    versions = ", ".join(f"{package} {version}" for package, version in backend.versions.items())
    capabilities = ", ".join(name for name, has in backend.capabilities.items() if has)
    return f"{backend.device}; {versions}\ncapabilities: {capabilities or 'tracing only'}"
