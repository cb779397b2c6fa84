"""Keeps ranks alike: checks that they were set up the same, and copies rank 0's tensors."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from samestep._errors import SetupError
from samestep.distributed.buckets import send_in_turn
from samestep.distributed.collectives import Group


def gather_json(group: Group, value: Any, name: str) -> list[Any]:
    """Every rank's `value`, which JSON must be able to hold. It reads the host."""
    encoded = json.dumps(value).encode()
    lengths = group.all_gather(torch.tensor([len(encoded)]).to(group.device), name=f"{name} size")
    padded = bytearray(encoded.ljust(int(lengths.cpu().max())))
    rows = group.all_gather(torch.frombuffer(padded, dtype=torch.uint8).to(group.device), name=name)
    return [json.loads(row.numpy().tobytes()) for row in rows.cpu()]


def require_same(group: Group, subject: str, facts: Mapping[str, str]) -> None:
    """Raise a `SetupError` on every rank unless all give the same facts, in the same order."""
    if group.world_size > 1 and (detail := difference(group, subject, facts)):
        raise SetupError(
            f"The ranks differ in their {subject}: {detail}. Build it the same way on every rank."
        )


def difference(group: Group, subject: str, facts: Mapping[str, str]) -> str | None:
    """How the first rank that is unlike rank 0 differs from it, if there is one."""
    first, *others = gather_json(group, dict(facts), subject)
    for rank, theirs in enumerate(others, start=1):
        if list(theirs.items()) == list(first.items()):
            continue
        differences = [
            f"{key} is {first.get(key, 'absent')} on rank 0 "
            f"but {theirs.get(key, 'absent')} on rank {rank}"
            for key in first | theirs
            if first.get(key) != theirs.get(key)
        ]
        return "; ".join(differences[:5]) or f"rank {rank} has its parts in another order"
    return None


def describe(tensor: Tensor) -> str:
    """The facts about a tensor on which ranks must agree."""
    frozen = "" if tensor.requires_grad else " (no gradient)"
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{frozen}"


@torch.no_grad()
def copy_from_first(group: Group, tensors: Sequence[Tensor], name: str) -> None:
    """Overwrite `tensors` with rank 0's."""
    copies = send_in_turn(
        tensors, lambda flat, _, label: group.broadcast_async(flat, name=label), name
    )
    for place, copy in copies:
        tensors[place].copy_(copy)
