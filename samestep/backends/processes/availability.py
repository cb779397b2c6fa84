"""Finds out which backends work here. Each is tried in a process of its own, which may crash."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from samestep._errors import SetupError
from samestep.backends.registry import backend_names, create_backend, fix_for

_LIMIT = 120  # seconds for one backend to start
_MARK = "samestep-availability:"  # vendors print too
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


def probe_backends() -> list[Availability]:
    """Try every backend."""
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
        return list(threads.map(_try_safely, backend_names()))


def _try_safely(name: str) -> Availability:
    package = _VENDOR_PACKAGES.get(name.partition(":")[0])
    if package is not None and importlib.util.find_spec(package) is None:
        reason = f"The {package} package is not installed. {fix_for(name)}"
        return Availability(name, usable=False, reason=reason)
    command = [sys.executable, "-c", f"import {__name__} as survey; survey._report({name!r})"]
    alone = {k: v for k, v in os.environ.items() if k not in ("WORLD_SIZE", "HOROVOD_SIZE")}
    try:
        child = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_LIMIT, env=alone
        )
    except subprocess.TimeoutExpired:
        trouble = f"did not start within {_LIMIT} s"
    else:
        if _MARK in child.stdout:
            return Availability(**json.loads(child.stdout.split(_MARK)[-1].splitlines()[0]))
        last_words = "".join(f": {line}" for line in child.stderr.strip().splitlines()[-1:])
        trouble = f"crashed as it started (exit status {child.returncode}{last_words})"
    return Availability(name, usable=False, reason=f"It {trouble}. {fix_for(name)}")


def _report(name: str) -> None:
    try:
        backend = create_backend(name)
    except SetupError as error:
        found = Availability(name, usable=False, reason=str(error))
    else:
        capabilities = dataclasses.asdict(backend.capabilities)
        found = Availability(
            name, True, backend.evidence, backend.device_name, backend.versions(), capabilities
        )
    print(_MARK + json.dumps(dataclasses.asdict(found)), flush=True)
