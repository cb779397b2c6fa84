"""Deep Gradient Compression's memory, for users with an exchange of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.checkpoint.format.values import Residual
from samestep.checkpoint.objects.generic import OwnState, adapts
from samestep.engine.validation import require_number
from samestep.optimizers.compression.elements import take
from samestep.state.slots import working_dtype
from samestep.utils.trees import map_tensors

_UNINITIALIZED = "Call initialize(named_parameters) before load_state_dict."


def correct_momentum(
    grad: Tensor, momentum: Tensor, factor: Tensor, nesterov: bool
) -> tuple[Tensor, Tensor]:
    """The new local momentum u, and the direction d that it gives."""
    if nesterov:
        momentum = (momentum + grad) * factor
        return momentum, momentum + grad
    momentum = torch.addcmul(grad, momentum, factor)
    return momentum, momentum


class Memory:
    """The memory that remembers nothing."""

    def initialize(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Allocate what is kept for each parameter."""

    def compensate(self, grad: Tensor, name: str, accumulate: bool = True) -> Tensor:
        """What to choose elements from, given a parameter's new gradient."""
        return grad

    def update(self, name: str, ctx: Sequence[Any]) -> None:
        """Forget the elements that were sent, whose row-major indices are `ctx[0]`."""

    def state_dict(self) -> dict[str, Any]:
        """All that it keeps."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy from a `state_dict`."""


class DGCSGDMemory(Memory):
    """The local momentum u and the velocity v, which holds all that has not been sent.

    Args:
        gradient_clipping: a function from tensor to tensor, applied to each gradient first.
        momentum_masking: forget u too where v was sent.
    """

    def __init__(
        self,
        momentum: float = 0.9,
        nesterov: bool = False,
        gradient_clipping: Callable[[Tensor], Tensor] | None = None,
        momentum_masking: bool = True,
    ) -> None:
        require_number("momentum", momentum, at_least=0)
        check_clipping(gradient_clipping)
        self.momentum, self.nesterov = momentum, nesterov
        self.gradient_clipping, self.momentum_masking = gradient_clipping, momentum_masking
        self.momentums: dict[str, Tensor] = {}
        self.velocities: dict[str, Tensor] = {}

    def initialize(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        for name, param in named_parameters:
            self.momentums[name] = param.new_zeros(param.shape, dtype=working_dtype(param.dtype))
            self.velocities[name] = torch.zeros_like(self.momentums[name])

    @torch.no_grad()
    def compensate(self, grad: Tensor, name: str, accumulate: bool = True) -> Tensor:
        """Add d to v and return v itself, or without `accumulate` return d and leave v alone."""
        momentum, velocity = self._kept(name)
        _require_shape(name, momentum, grad)
        grad = grad.to(momentum.dtype, copy=self.gradient_clipping is not None)
        if self.gradient_clipping is not None:
            grad = self.gradient_clipping(grad)
        factor = momentum.new_full((), self.momentum)
        new_momentum, direction = correct_momentum(grad, momentum, factor, self.nesterov)
        momentum.copy_(new_momentum)
        return velocity.add_(direction) if accumulate else direction

    def update(self, name: str, ctx: Sequence[Any]) -> None:
        momentum, velocity = self._kept(name)
        indices = torch.as_tensor(ctx[0]).to(velocity.device, torch.int64).reshape(-1)
        kept = (velocity, momentum) if self.momentum_masking else (velocity,)
        take(kept, indices, clear=None, eager=True)

    def state_dict(self) -> dict[str, Any]:
        return {"momentums": dict(self.momentums), "velocities": dict(self.velocities)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy the tensors that `state_dict` has, and keep the others."""
        if not self.momentums:
            raise RuntimeError(_UNINITIALIZED)
        for kept, saved in _paired(self.state_dict(), state_dict):
            kept.copy_(saved)

    def _kept(self, name: str) -> tuple[Tensor, Tensor]:
        if name not in self.momentums:
            raise ValueError(f"There is no memory for {name!r}. Pass it to initialize() first.")
        return self.momentums[name], self.velocities[name]


def _paired(live: Mapping[str, Any], saved: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Each kept tensor that has a saved value, and that value, if all their shapes agree."""
    pairs = []
    for key, tensors in live.items():
        for name, kept in tensors.items():
            if name in saved[key]:
                _require_shape(name, kept, saved[key][name])
                pairs.append((kept, saved[key][name]))
    return pairs


def _require_shape(name: str, kept: Tensor, given: Tensor) -> None:
    if given.shape != kept.shape:
        raise ValueError(f"{name} has shape {tuple(kept.shape)}, not {tuple(given.shape)}.")


@adapts(DGCSGDMemory)
class _MemoryState(OwnState):
    """Saves the memory per rank, so that its mean survives a change in the number of ranks."""

    def capture(self) -> SavedObject:
        saved = super().capture()
        return replace(saved, state=map_tensors(Residual, saved.state))

    def check_state(self, state: Any) -> None:
        if not self.target.momentums:
            raise ValueError(_UNINITIALIZED)
        _paired(DGCSGDMemory.state_dict(self.target), state)


def check_clipping(gradient_clipping: object) -> None:
    """Raise a `ValueError` unless `gradient_clipping` is a function or None."""
    if gradient_clipping is not None and not callable(gradient_clipping):
        raise ValueError(
            f"gradient_clipping must be a function of a tensor, not {gradient_clipping!r}."
        )
