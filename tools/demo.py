"""Train on every backend that some environment here has, and show the runs side by side."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

ENVS = Path(__file__).resolve().parent.parent / ".envs"
COMPARED_STEPS = 20


def samestep(python: Path, *arguments: str) -> dict[str, Any]:
    command = [str(python), "-m", "samestep", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 2):
        sys.exit(done.stderr)
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def main() -> None:
    console = Console()
    vendors = [ENVS / name / "bin" / "python" for name in ("main", "xla", "cerebras")]
    usable: dict[str, tuple[Path, dict[str, Any]]] = {}
    known: dict[str, None] = {}
    with console.status("Looking for backends"):
        for python in [Path(sys.executable), *filter(Path.exists, vendors)]:
            for backend in samestep(python, "backends")["backends"]:
                known[backend["name"]] = None
                if backend["usable"]:
                    usable.setdefault(backend["name"], (python, backend))

    table = Table("backend", "ranks", "evidence", "last loss", "largest gap", "accuracy")
    table.title = "LARS on handwritten digits"
    first: list[float] = []
    for name, (python, backend) in usable.items():
        for ranks in ("1", "2") if backend["capabilities"]["ranks"] else ("1",):
            with console.status(f"Training on {name} with {ranks} rank(s)"):
                flags = ["--optimizer", "lars", "--backend", name, "--ranks", ranks]
                run = samestep(python, "train", *flags)
            if "error" in run:
                table.add_row(name, ranks, "not-run", Text(run["error"]))
            elif not run["losses"]:
                table.add_row(name, ranks, run["evidence"], "-", "-", "-")
            else:
                early = run["losses"][:COMPARED_STEPS]
                first = first or early
                gap = max(abs(a - b) for a, b in zip(first, early, strict=True))
                figures = f"{run['losses'][-1]:.6f}", f"{gap:.1e}", f"{run['accuracy']:.1%}"
                table.add_row(name, ranks, run["evidence"], *figures)
    table.caption = (
        f"The gap is from the first row's loss, over {COMPARED_STEPS} steps. "
        "Over hundreds, training magnifies differences in rounding."
    )
    console.print(table)
    if missing := [name for name in known if name not in usable]:
        console.print(f"Not available: {', '.join(missing)}. `make envs` adds the vendors' stacks.")


if __name__ == "__main__":
    main()
