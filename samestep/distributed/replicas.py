"""Keeps ranks alike: checks that they were set up the same, and copies rank 0's tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samestep._errors import SetupError
from samestep.distributed.buckets import send_in_turn
from samestep.distributed.collectives import Group
from samestep.distributed.objects import all_gather_json
from samestep.state.slots import is_dtensor

_SHARES_BETWEEN_AGREEMENTS = 100


def require_same(group: Group, subject: str, facts: Mapping[str, str]) -> None:
    """Raise a `SetupError` on every rank unless all give the same facts, in the same order."""
    if group.world_size > 1 and (detail := difference(group, subject, facts)):
        raise SetupError(
            f"The ranks differ in their {subject}: {detail}. Build it the same way on every rank."
        )


def difference(group: Group, subject: str, facts: Mapping[str, str]) -> str | None:
    """How the first rank that is unlike rank 0 differs from it, if there is one."""
    first, *others = all_gather_json(group, dict(facts), subject)
    for rank, theirs in enumerate(others, start=1):
        if list(theirs.items()) == list(first.items()):
            continue
        differences = [
            f"{key} is {first.get(key, 'absent')} on rank 0 "
            f"but {theirs.get(key, 'absent')} on rank {rank}"
            for key in first | theirs
            if first.get(key) != theirs.get(key)
        ]
        return "; ".join(differences[:5]) or f"rank {rank} has them in another order"
    return None


def describe(tensor: Tensor) -> str:
    """The facts about a tensor on which ranks must agree."""
    frozen = "" if tensor.requires_grad else " (no gradient)"
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{frozen}"


@torch.no_grad()
def copy_from_rank0(group: Group, tensors: Sequence[Tensor], name: str) -> None:
    copies = send_in_turn(
        tensors, lambda flat, _, label: group.broadcast_async(flat, name=label), name
    )
    for index, copy in copies:
        tensors[index].copy_(copy)


class SharedBuffers:
    """Broadcasts rank 0's buffers to the other ranks, each time that `share` is called.

    A rank may resize a cache by itself. So the ranks agree now and then on which buffers have the
    same shape on all. A rank whose buffer has changed shape since then uses its old tensor.
    """

    def __init__(self, group: Group, can_read: bool) -> None:
        self._group, self._can_read, self._count = group, can_read, 0
        self._locations: list[tuple[dict[str, Any], str]] = []
        self._tensors: list[Tensor] = []

    def share(self, modules: Callable[[], Sequence[nn.Module]], anew: bool) -> None:
        """Broadcast the buffers. `modules` is called if `anew`, or when it is time to agree."""
        if anew or self._count % _SHARES_BETWEEN_AGREEMENTS == 0:
            self._agree([module._buffers for module in modules()])  # noqa: SLF001
        self._count += 1
        for index, (buffers, name) in enumerate(self._locations):
            now: Any = buffers[name] if name in buffers else None  # noqa: SIM401 (scripts have no `get`)
            if self._can_send(now) and now.shape == self._tensors[index].shape:
                self._tensors[index] = now.detach()
        with contextlib.ExitStack() as stack:
            for tensor in self._tensors:  # a graph that has saved one may still be needed
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))  # noqa: SLF001
            copy_from_rank0(self._group, self._tensors, "buffers")

    def _agree(self, modules: list[Any]) -> None:
        found = {
            f"{index} {name} {describe(buffers[name])}": (buffers, name)
            for index, buffers in enumerate(modules)
            for name, tensor in buffers.items()
            if self._can_send(tensor)
        }
        everyone = [list(found)]
        if self._can_read:  # else all ranks run one graph
            everyone = all_gather_json(self._group, everyone[0], "buffers")
        self._locations = [found[key] for key in sorted(set(found).intersection(*everyone))]
        self._tensors = [buffers[name].detach() for buffers, name in self._locations]

    def _can_send(self, tensor: Any) -> bool:
        if tensor is None or is_dtensor(tensor) or nn.parameter.is_lazy(tensor):
            return False
        dense = tensor.layout is torch.strided and tensor.device.type == self._group.device.type
        return dense and not (tensor.is_complex() or tensor.is_inference())
