"""A command's standard output: text for people, or one JSON object and nothing else."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

EVIDENCE = {
    "hardware": "it ran on the device named above",
    "vendor-cpu": "the vendor's real software ran, on a CPU",
    "lowered": "one step was traced and lowered, and nothing was computed",
    "emulated": "plain torch ran on a CPU, under the accelerators' rules",
}


class Output:
    """Under `--json`, sends all else to standard error, even what vendors and ranks print."""

    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self._console = Console(highlight=False)
        self._result: dict[str, Any] | None = None

    def __enter__(self) -> Output:
        if self.as_json:
            sys.stdout.flush()
            self._stdout, self._descriptor = sys.stdout, os.dup(1)
            os.dup2(2, 1)
            sys.stdout = sys.stderr
        return self

    def __exit__(self, *exception: object) -> None:
        if self.as_json:
            self._stdout.flush()
            os.dup2(self._descriptor, 1)
            os.close(self._descriptor)
            sys.stdout = self._stdout
            if self._result is not None:
                print(json.dumps(_finite(self._result)), flush=True)

    def json(self, result: dict[str, Any]) -> None:
        """Set the object that `--json` prints as the command ends."""
        self._result = result

    def show(self, *renderables: Any, **style: Any) -> None:
        """Print for people, unless `--json` was given."""
        if not self.as_json:
            self._console.print(*renderables, **style)


def label_table(rows: Mapping[str, str] | None = None) -> Table:
    """A table of bold labels, each with plain text beside it."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in (rows or {}).items():
        table.add_row(label, Text(text))
    return table


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
