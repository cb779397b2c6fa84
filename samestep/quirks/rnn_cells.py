"""LSTM and GRU cells, for a plug-in's device that lacks them.

On any such device torch's recurrent layers call a fused cell, and have no other way to run.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from samestep.quirks.mends.recurrent import CELLS
from samestep.utils import devices

#: As `Backend.mends_used`.
used: set[str] = set()
_libraries: dict[str, torch.library.Library] = {}  # a kernel lasts only as long as its library


def supply_if_missing(device: torch.device) -> None:
    """Register the cells that `device` fails to run, in plain operations."""
    for kind in ("lstm", "gru") if devices.is_plugged_in(device) else ():
        if kind not in _libraries and not devices.passes(functools.partial(_try, kind), device):
            library = _libraries[kind] = torch.library.Library("aten", "IMPL")
            for key in ("AutogradPrivateUse1", "CompositeExplicitAutograd"):
                library.impl(f"_thnn_fused_{kind}_cell", functools.partial(_cell, kind), key)


def _try(kind: str, device: torch.device) -> bool:
    x, weight = (torch.ones(n, 1, device=device) for n in (1, 4 if kind == "lstm" else 3))
    getattr(torch, f"{kind}_cell")(x, (x, x) if kind == "lstm" else x, weight, weight)
    return True


def _cell(
    kind: str,
    of_input: Tensor,
    of_output: Tensor,
    kept: Tensor,
    input_bias: Tensor | None = None,
    output_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    used.add("recurrence")
    of_input = of_input if input_bias is None else of_input + input_bias
    of_output = of_output if output_bias is None else of_output + output_bias
    # An LSTM reads only its memory from the state, and a GRU only its last output.
    return *CELLS[kind](of_input, of_output, (kept, kept)), kept.new_empty(0)
