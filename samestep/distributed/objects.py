"""Sends JSON between ranks, in blocks of one size so that XLA never compiles for a new one."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samestep.distributed.collectives import Group
from samestep.distributed.fingerprints import uncounted


def broadcast_json(group: Group, value: Any, name: str) -> Any:
    mine = value if group.rank == 0 else None
    return _send(group, mine, 1 << 14, lambda block: group.broadcast(block, name=name))[0]


def all_gather_json(group: Group, value: Any, name: str) -> list[Any]:
    return _send(group, value, 1 << 11, lambda block: group.all_gather(block, name=name))


def _send(group: Group, value: Any, size: int, move: Callable[[Tensor], Tensor]) -> list[Any]:
    unsent = zlib.compress(json.dumps(value).encode(), 1)
    readers: list[Any] = []
    texts: list[bytes] = []
    while not readers or not all(reader.eof for reader in readers):  # zlib marks its own end
        block, unsent = bytearray(unsent[:size].ljust(size, b"\0")), unsent[size:]
        with uncounted(group):
            moved = move(torch.frombuffer(block, dtype=torch.uint8).to(group.device))
        rows = moved.cpu().view(-1, size).numpy()
        readers, texts = readers or [zlib.decompressobj() for _ in rows], texts or [b""] * len(rows)
        for index, (reader, row) in enumerate(zip(readers, rows, strict=True)):
            texts[index] += reader.decompress(row.tobytes())
    return [json.loads(text) for text in texts]
