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
    for mode in ("lstm", "gru") if devices.is_plugged_in(device) else ():
        if mode not in _libraries and not devices.passes(functools.partial(_try, mode), device):
            library = _libraries[mode] = torch.library.Library("aten", "IMPL")
            for key in ("AutogradPrivateUse1", "CompositeExplicitAutograd"):
                library.impl(f"_thnn_fused_{mode}_cell", functools.partial(_cell, mode), key)


def _try(mode: str, device: torch.device) -> bool:
    x, weight = (torch.ones(n, 1, device=device) for n in (1, 4 if mode == "lstm" else 3))
    getattr(torch, f"{mode}_cell")(x, (x, x) if mode == "lstm" else x, weight, weight)
    return True


def _cell(
    mode: str,
    input_gates: Tensor,
    hidden_gates: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    used.add("recurrence")
    input_gates = input_gates if input_bias is None else input_gates + input_bias
    hidden_gates = hidden_gates if hidden_bias is None else hidden_gates + hidden_bias
    # An LSTM reads only its memory from the state, and a GRU only its last output.
    return *CELLS[mode](input_gates, hidden_gates, (state, state)), state.new_empty(0)
