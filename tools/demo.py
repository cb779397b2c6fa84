"""Run one unmodified script on every backend that some environment here has, side by side."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = Path("examples", "scripts", "classifier.py")


def samestep(python: Path, command: str, *arguments: str | Path) -> tuple[dict[str, Any], str]:
    """A command's result, and all else that it printed."""
    line = [python, "-m", "samestep", command, "--json", *arguments]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT)
    if not done.stdout:
        sys.exit(done.stderr)
    return json.loads(done.stdout), done.stderr


def outcome(python: Path, backend: str, ranks: str, weights: list[torch.Tensor]) -> list[str]:
    """A row's cells. The run's last weights are added to `weights`."""
    with tempfile.TemporaryDirectory() as folder:
        flags, saved = ["--backend", backend, "--ranks", ranks], Path(folder, "model.pt")
        run, printed = samestep(python, "run", *flags, SCRIPT, "--out", saved)
        if run.get("status") != 0:
            reasons = (finding["reason"] for finding in run.get("findings", ()))
            return ["not-run", next(reasons, run["error"] or "failed")]
        if run["lowered"]:
            return [run["evidence"], "its step lowers"]
        state = torch.load(saved, weights_only=True)
    weights.append(torch.cat([tensor.flatten().float() for tensor in state.values()]))
    last_line = printed.rpartition("accuracy")[2].splitlines()[0]
    gap = (weights[-1] - weights[0]).abs().max()
    return [run["evidence"], f"accuracy{last_line}", f"{gap:.1e}"]


def main() -> None:
    console = Console()
    vendors = [ROOT / ".envs" / name / "bin" / "python" for name in ("main", "xla", "cerebras")]
    usable: dict[str, tuple[Path, dict[str, Any]]] = {}
    known: dict[str, None] = {}
    with console.status("Looking for backends"):
        for python in [Path(sys.executable), *filter(Path.exists, vendors)]:
            for backend in samestep(python, "backends")[0]["backends"]:
                known[backend["name"]] = None
                if backend["usable"]:
                    usable.setdefault(backend["name"], (python, backend["capabilities"]))

    table = Table("backend", "ranks", "evidence", "last epoch", "largest gap")
    table.title = f"samestep run --backend B --ranks N {SCRIPT}"
    weights: list[torch.Tensor] = []
    for name, (python, can) in usable.items():
        for ranks in ("1", "2") if can["ranks"] and can["eager"] else ("1",):
            with console.status(f"Running on {name} with {ranks} rank(s)"):
                table.add_row(name, ranks, *map(Text, outcome(python, name, ranks, weights)))
    table.caption = "The script is written for one GPU. The gap is from the first row's weights."
    console.print(table)
    if missing := [name for name in known if name not in usable]:
        console.print(f"Not available: {', '.join(missing)}. `make envs` adds the vendors' stacks.")


if __name__ == "__main__":
    main()
