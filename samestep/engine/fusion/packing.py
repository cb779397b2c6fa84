"""Lays tensors out so that one call of a rule covers many of them, or a part of one."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from samestep.distributed.buckets import split_like
from samestep.engine.rules import State


def move_together(tensors: Sequence[Tensor]) -> Tensor:
    """Turn `tensors`, still the same objects, into views of one new vector, and return that."""
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    for tensor, view in zip(tensors, split_like(flat, tensors), strict=True):
        tensor.data = view
    return flat


def in_memory_order(tensor: Tensor) -> Tensor | None:
    """A flat view of a tensor without gaps, such as a channels_last one."""
    if tensor.is_contiguous():
        return tensor.view(-1)
    ordered = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return ordered.view(-1) if ordered.is_contiguous() else None


class Pack:
    """Small parameters that are updated as one.

    Their state lives joined. Their weights are copied in and out, since a user's parameters
    that shared their memory would no longer save or copy as they did. `scratch` has a row for
    weights and one for gradients, and other packs use it too.
    """

    def __init__(
        self,
        places: list[int],
        params: Sequence[Tensor],
        states: Sequence[State],
        slot_names: Sequence[str],
        scratch: tuple[Tensor, Tensor],
    ) -> None:
        # torch.cat is several times quicker on tensors of one shape, so those go side by side.
        self.places = sorted(places, key=lambda place: params[place].shape)
        self.slots = [move_together([states[i][name] for i in self.places]) for name in slot_names]
        self._weights = [params[place].detach() for place in self.places]
        self._sizes = [weight.numel() for weight in self._weights]
        self._weight, self._grad = (row[: sum(self._sizes)] for row in scratch)
        self._parts = split_like(self._weight, self._weights)
        self._owners: Tensor | None = None
        self._runs: list[tuple[slice, Tensor, Tensor]] = []
        first = offset = 0
        for shape, members in groupby(weight.shape for weight in self._weights):
            count = len(list(members))
            joined = (count * shape[0], *shape[1:]) if shape else (count,)
            weights, grads = (row[offset:][: count * shape.numel()].view(joined) for row in scratch)
            self._runs.append((slice(first, first + count), weights, grads))
            first, offset = first + count, offset + count * shape.numel()

    # Inference mode spares each copy autograd's dispatch, which is a third of its time.
    @torch.inference_mode()
    def gather(self, grads: list[Tensor]) -> list[Tensor]:
        """The joined weights, gradients and slots."""
        for members, weights_out, grads_out in self._runs:
            concatenate = torch.cat if self._weights[members.start].ndim else torch.stack
            concatenate(self._weights[members], out=weights_out)
            concatenate(grads[members], out=grads_out)
        return [self._weight, self._grad, *self.slots]

    @torch.inference_mode()
    def scatter(self) -> None:
        """Copy the joined weights back."""
        torch._foreach_copy_(self._weights, self._parts)

    def per_entry(self, steps: Tensor) -> Tensor:
        """The set's `steps`, repeated for every entry of each parameter."""
        if self._owners is None:
            owners = torch.tensor(self.places).repeat_interleave(torch.tensor(self._sizes))
            self._owners = owners.to(steps.device, torch.int32)
        return steps.index_select(0, self._owners)


class Solo:
    """A parameter that is updated where it lies, as a flat tensor."""

    def __init__(
        self, place: int, weight: Tensor, slots: list[Tensor], strides: tuple[int, ...]
    ) -> None:
        self.place, self.weight, self.slots, self._strides = place, weight, slots, strides
        self._contiguous = strides == ()

    @classmethod
    def of(cls, place: int, param: Tensor, slots: Sequence[Tensor]) -> Solo | None:
        """None if the parameter and its slots do not share one layout without gaps."""
        tensors = [param.detach(), *slots]
        contiguous = all(tensor.is_contiguous() for tensor in tensors)
        if not contiguous and any(tensor.stride() != param.stride() for tensor in slots):
            return None
        flat = [view for view in map(in_memory_order, tensors) if view is not None]
        # GPU kernels count on aligned memory, on lengths above 1, and on 32-bit indices.
        if len(flat) < len(tensors) or param.data_ptr() % 16 or not 1 < param.numel() < 2**31:
            return None
        return cls(place, flat[0], flat[1:], () if contiguous else param.stride())

    def gather(self, grad: Tensor) -> list[Tensor]:
        """The flat weight, gradient and slots. A gradient from autograd needs no copy."""
        if self._contiguous:
            return [self.weight, grad.ravel(), *self.slots]
        if grad.stride() != self._strides:
            grad = grad.new_empty_strided(grad.shape, self._strides).copy_(grad)
        return [self.weight, grad.as_strided(self.weight.shape, (1,)), *self.slots]
