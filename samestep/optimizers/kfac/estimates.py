"""Watches forward and backward passes, and turns them into estimates of the factors."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.backends.base import Capabilities
from samestep.engine.precision import full_precision
from samestep.optimizers.kfac.layers import input_pieces, output_pieces
from samestep.optimizers.kfac.selection import Block
from samestep.optimizers.kfac.symmetric import second_moment
from samestep.utils.torch_internals import hidden_from_dynamo

Deferred = Callable[[], Tensor]


class Tally(NamedTuple):
    """The estimates of one factor since the last step."""

    total: Tensor  # of the finite ones
    finite: Tensor
    seen: int


class Collector:
    """Adds up Â and Ĝ over every call of a layer that a `backward()` reaches.

    Args:
        blocks: the layers to watch, for as long as the collector lives.
        capabilities: the backend's.
        is_due: a method that says whether this step updates the factors.
        grad_scaler: what the loss has been multiplied by, if anything.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        capabilities: Capabilities,
        is_due: Callable[[], bool],
        grad_scaler: Any,
    ) -> None:
        self._blocks, self._capabilities = blocks, capabilities
        # A cycle would keep a discarded K-FAC's hooks at work until the next garbage collection.
        self._is_due, self._grad_scaler = weakref.WeakMethod(is_due), grad_scaler
        self._tallies: dict[tuple[Block, str], Tally] = {}
        self._postponed: list[tuple[Block, str, Deferred]] = []
        for block in blocks:
            # Prepended, so that it sees the output before another hook replaces it.
            handle = block.layer.module.register_forward_hook(
                _ForwardHook(self, block), prepend=True, with_kwargs=True
            )
            weakref.finalize(self, handle.remove)

    def take(self) -> dict[tuple[Block, str], Tally]:
        """What has been collected for each (block, "A" or "G"). It then starts afresh."""
        for block, factor, estimate in self._postponed:
            self._add(block, factor, estimate())
        tallies = self._tallies
        self.clear()
        return tallies

    def clear(self) -> None:
        self._tallies, self._postponed = {}, []

    def on_forward(self, block: Block, inputs: Tensor, output: Tensor) -> Tensor:
        """The forward hook of a layer. It returns the output to go on with."""
        is_due = self._is_due()
        if not (output.requires_grad and output.numel() and is_due and is_due()):
            return output
        # An in-place operation on a view would cut the view's hook out of the graph. On any
        # other tensor the hook stays with the value that the layer returned.
        if output._is_view():  # noqa: SLF001
            output = output.clone()
        rows, positions = output.numel() // block.outputs, block.layer.positions(output)
        estimate: Deferred = partial(self._estimate, block, "A", inputs.detach(), rows, positions)
        # Hold the smaller of the two until backward, so that checkpointing still saves memory.
        if self._capabilities.retrace and inputs.numel() > block.inputs**2:
            estimate = partial(Tensor.detach, estimate())
        output.register_hook(partial(self._on_backward, block, [estimate], rows, positions))
        return output

    def _on_backward(
        self, block: Block, held: list[Deferred], rows: int, positions: int, grad: Tensor | None
    ) -> None:
        if grad is None:
            return
        # The graph may outlive this pass, through a loss that the user keeps. Its input must not.
        work = [("A", held.pop())] if held else []
        work.append(("G", partial(self._estimate, block, "G", grad.detach(), rows, positions)))
        for factor, estimate in work:
            if self._capabilities.retrace:
                self._add(block, factor, estimate())
            else:  # outside an optimizer's step, a wafer's matmuls run in half precision
                self._postponed.append((block, factor, estimate))

    @hidden_from_dynamo  # compiled with the model, it would take the model's precision
    def _estimate(
        self, block: Block, factor: str, tensor: Tensor, rows: int, positions: int
    ) -> Tensor:
        layer, eager = block.layer, self._capabilities.eager
        pieces: Iterable[Tensor]
        with full_precision(tensor.device):
            tensor = tensor.float()
            if factor == "A":
                numel = rows * block.inputs
                pieces = input_pieces(layer, tensor, numel) if eager else [layer.input_rows(tensor)]
            else:
                if self._grad_scaler is not None:
                    tensor = tensor / _loss_scale(self._grad_scaler, tensor)
                pieces = output_pieces(layer, tensor) if eager else [layer.output_rows(tensor)]
            moment = second_moment(
                pieces,
                with_ones=factor == "A" and block.bias is not None,
                in_strips=eager and tensor.device.type == "cpu",
            )
            return moment * (1 / (rows * positions**2))

    def _add(self, block: Block, factor: str, estimate: Tensor) -> None:
        # No element of XᵀX exceeds its trace, and every element of X is in the trace.
        finite = torch.isfinite(estimate.diagonal().sum())
        total = torch.where(finite, estimate, torch.zeros_like(finite, dtype=estimate.dtype))
        tally = Tally(total, finite.float(), 1)
        if before := self._tallies.get((block, factor)):
            tally = Tally(before.total + total, before.finite + tally.finite, before.seen + 1)
        self._tallies[block, factor] = tally


class _ForwardHook:
    """Keeps no collector alive, and does nothing in a copied or pickled model."""

    def __init__(self, collector: Collector | None = None, block: Block | None = None) -> None:
        self._collector = weakref.ref(collector) if collector else None
        self._block = block

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _ForwardHook, ()

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
    ) -> Tensor:
        collector = self._collector() if self._collector else None
        if collector is None or self._block is None or not module.training:
            return output
        return collector.on_forward(self._block, (*args, *kwargs.values())[0], output)


def _loss_scale(scaler: Any, like: Tensor) -> Tensor | float:
    if isinstance(scaler, torch.amp.GradScaler):
        return scaler.scale(like.new_ones(()))  # `get_scale` would stall the device
    return scaler.get_scale() if hasattr(scaler, "get_scale") else scaler()
