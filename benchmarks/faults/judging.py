"""Runs `samestep compare` on the planted backends, and checks what it says."""

from __future__ import annotations

import json
import linecache
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.faults import backends, jobs
from benchmarks.faults.backends import FAULTS, SOUND, Fault

ROOT = Path(__file__).resolve().parents[2]
XLA_PYTHON = ROOT / ".envs" / "xla" / "bin" / "python"


def install(folder: Path) -> dict[str, str]:
    """Register the backends as a package would. Gives the environment that finds them."""
    (metadata := folder / "planted-1.dist-info").mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: planted\nVersion: 1\n")
    entries = (f"{name} = {backends.__name__}:{name}\n" for name in (*FAULTS, *SOUND, "bare_xla"))
    (metadata / "entry_points.txt").write_text("[samestep.backends]\n" + "".join(entries))
    paths = filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), "PJRT_DEVICE": "CPU"}


def rows(job: str, names: list[str], *flags: object) -> list[dict[str, Any]]:
    """What `compare` says of each backend, beside cpu."""
    pythons = [f"--python={name}={XLA_PYTHON}" for name in names if "xla" in name]
    command = [sys.executable, "-m", "samestep", "compare", f"{jobs.__name__}:{job}", "--json"]
    command += [f"--backends=cpu,{','.join(names)}", *pythons, *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | install(Path(folder))
        done = subprocess.run(command, capture_output=True, env=env, check=False, text=True)
    found = json.loads(done.stdout or "{}").get("backends")
    assert found and found[0]["status"] == "reference", done.stdout + done.stderr[-3000:]
    return found[1:]


def misses(fault: Fault, row: dict[str, Any]) -> list[str]:
    """What a row gets wrong about its fault."""
    if row["status"] != "differs" or (culprit := row["culprit"]) is None:
        return [f"{row['status']}: {row['error']}"]
    code = linecache.getline(culprit["file"] or "", culprit["line"] or 0).strip()
    checks = {
        "cause": culprit["cause"] == fault.cause,
        "operation": (fault.operation or "") in (culprit["operation"] or ""),
        "line": fault.line is None or code.endswith(f"# {fault.line}"),
        "phase": fault.cause == "collective" or culprit["phase"] == fault.phase,
        "step": culprit["step"] == fault.step,
    }
    return [f"{key} is {culprit[key]}" for key, holds in checks.items() if not holds]


def planted(names: list[str]) -> dict[str, list[str]]:
    """The misses of each. Faults that share a job share one comparison."""
    found = {}
    for job, ranks in sorted({(FAULTS[name].job, FAULTS[name].ranks) for name in names}):
        some = [name for name in names if (FAULTS[name].job, FAULTS[name].ranks) == (job, ranks)]
        for name, row in zip(some, rows(job, some, "--steps=4", f"--ranks={ranks}"), strict=True):
            found[name] = misses(FAULTS[name], row)
    return found


def of_xla(name: str, *flags: object) -> dict[str, Any]:
    """The row of XLA without its rewrites, with the comment on the culprit's line as "tag"."""
    (row,) = rows(name, ["bare_xla"], "--steps=2", *flags)
    culprit = row["culprit"] or {"file": "", "line": 0}
    return row | {
        "tag": linecache.getline(culprit["file"] or "", culprit["line"] or 0)
        .partition("# ")[2]
        .strip()
    }
