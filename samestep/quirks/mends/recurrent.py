"""Recurrent layers, unrolled into linear ones. Cerebras's casts break torch's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

State = tuple[Tensor, ...]  # the output, then whatever else a cell keeps
Cell = Callable[[Tensor, Tensor, State], State]  # given the input's and the hidden state's gates


def check_input(layer: nn.RNNBase, input: Tensor, batch_sizes: Tensor | None) -> Any:
    """The layer before hands over half precision, which torch accepts only under its autocast."""
    dtype = next(layer.parameters()).dtype
    if input.device.type != "lazy" or input.dtype == dtype:
        return NotImplemented
    return layer.check_input(input.to(dtype), batch_sizes)


def past_the_casts(mode: str, input: Tensor, *args: Any) -> Any:
    """Bypass the vendor's wrapper of `_VF`, which fails before any mode sees the call."""
    return getattr(torch, mode)(input, *args) if input.device.type == "lazy" else NotImplemented


def _lstm(x_gates: Tensor, h_gates: Tensor, state: State) -> State:
    in_gate, forget_gate, candidate, out_gate = (x_gates + h_gates).chunk(4, -1)
    memory = forget_gate.sigmoid() * state[1] + in_gate.sigmoid() * candidate.tanh()
    return out_gate.sigmoid() * memory.tanh(), memory


def _gru(x_gates: Tensor, h_gates: Tensor, state: State) -> State:
    x_reset, x_update, x_new = x_gates.chunk(3, -1)
    h_reset, h_update, h_new = h_gates.chunk(3, -1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (candidate + (x_update + h_update).sigmoid() * (state[0] - candidate),)


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x_gates, h_gates, state: ((x_gates + h_gates).tanh(),),
    "rnn_relu": lambda x_gates, h_gates, state: ((x_gates + h_gates).relu(),),
}


def _one_step(
    cell: Cell,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Any:
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    state = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _scan(
    cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], biased: bool, backwards: bool
) -> tuple[Tensor, State]:
    """One layer in one direction, over the first dimension."""
    w_ih, w_hh, *rest = weights
    b_ih, b_hh, *projections = rest if biased else (None, None, *rest)
    order = slice(None, None, -1 if backwards else 1)
    outputs = []
    for x_gates in F.linear(x, w_ih, b_ih).unbind()[order]:
        state = cell(x_gates, F.linear(state[0], w_hh, b_hh), state)
        for projection in projections:
            state = (F.linear(state[0], projection), *state[1:])  # type: ignore[arg-type]
        outputs.append(state[0])
    return torch.stack(outputs[order]), state


def _layers(
    cell: Cell,
    input: Tensor,
    hx: Any,
    params: Any,
    has_biases: Any,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if not isinstance(has_biases, bool):  # a packed sequence, whose shapes depend on values
        return NotImplemented
    first = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    directions = 1 + bidirectional
    per_layer = len(params) // (num_layers * directions)
    x, last = input.transpose(0, 1) if batch_first else input, []
    for layer in range(num_layers):
        if layer and dropout and train:
            x = F.dropout(x, dropout)
        outputs = []
        for direction in range(directions):
            n = layer * directions + direction
            state = tuple(tensor[n] for tensor in first)
            weights = params[n * per_layer : (n + 1) * per_layer]
            output, state = _scan(cell, x, state, weights, has_biases, direction == 1)
            outputs.append(output)
            last.append(state)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


REWRITES: dict[str, Callable[..., Any]] = {
    mode + suffix: functools.partial(rewrite, cell)
    for mode, cell in CELLS.items()
    for suffix, rewrite in (("", _layers), ("_cell", _one_step))
}
