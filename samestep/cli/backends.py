"""List the backends: what is usable here, and what would fix the rest."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from rich.table import Table
from rich.text import Text

from samestep._errors import SetupError, UsageError
from samestep.backends.registry import backend_names, create_backend, fix_for
from samestep.cli.output import Output
from samestep.processes import child

_LIMIT = 120  # seconds for one backend to start
_VENDOR_PACKAGES = {"horovod": "horovod", "xla": "torch_xla", "cerebras": "cerebras"}


@dataclass
class Availability:
    """One backend on this machine. `reason` says why it is not usable, and what would fix it."""

    name: str
    usable: bool
    evidence: str = "not-run"
    device: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    capabilities: dict[str, bool] = field(default_factory=dict)
    reason: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no arguments of its own."""


def run(args: argparse.Namespace, output: Output) -> int:
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
        found = list(threads.map(_try_safely, backend_names()))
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


def _try_safely(name: str) -> Availability:
    """Start a backend in a process of its own, which may crash."""
    package = _VENDOR_PACKAGES.get(name.partition(":")[0])
    if package is not None and importlib.util.find_spec(package) is None:
        reason = f"The {package} package is not installed. {fix_for(name)}"
        return Availability(name, usable=False, reason=reason)
    try:
        return child.call(sys.executable, _LIMIT, _describe, name, quiet=True)
    except SetupError as error:
        reason = str(error)
    except (child.Lost, UsageError) as error:
        hung = isinstance(error.__cause__, TimeoutError)
        trouble = f"{name} did not start within {_LIMIT} s" if hung else str(error).rstrip(".")
        reason = f"{trouble}. {fix_for(name)}"
    return Availability(name, usable=False, reason=reason)


def _describe(name: str) -> Availability:
    backend = create_backend(name)
    capabilities = dataclasses.asdict(backend.capabilities)
    return Availability(
        name, True, backend.evidence, backend.device_name, backend.versions(), capabilities
    )
