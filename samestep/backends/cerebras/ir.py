"""Reads what Cerebras's tracer lowered. A clean exit alone proves little."""

from __future__ import annotations

import re
from pathlib import Path

from samestep._errors import SetupError
from samestep.backends.inspector import Lowering


def read_lowering(path: Path) -> Lowering:
    """Parse the signature of the graph in a `cirh.mlir` file."""
    text = path.read_text() if path.exists() else ""
    signature = re.search(r"func @\w+\((.*?)\) ->", text)
    if signature is None:
        raise SetupError(
            f"Cerebras traced the step but lowered nothing to {path}: it holds an operation that "
            "the wafer lacks, or no step ran. `samestep check` lists such operations."
        )
    carried: set[str] = set()
    constant: set[str] = set()
    frozen = 0
    for argument in signature[1].split("%arg")[1:]:
        if "placeholder" in argument:
            frozen += 1
        elif name := re.search(r'tf\.resource_name = "state\.([^"]+)"', argument):
            (carried if "tf.aliasing_output" in argument else constant).add(name[1])
    return Lowering(path, frozenset(carried), frozenset(constant), frozen)
