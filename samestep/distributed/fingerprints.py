"""Checksums that find the tensors which differ between ranks, for a few bytes on the network."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from samestep.distributed.collectives import Group

_ROW = 1024
_SMALL = 16 * _ROW  # elements that are quicker to bring to the host than to reduce
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensor: Tensor, eager: bool) -> int:
    """A number that depends on every element and its index, but not on strides or threads.

    It is a host read. On a device that is not `eager` and so cannot show a tensor's bits, a
    large tensor's checksum is only as fine as a float32 sum of 1024 elements.
    """
    flat = tensor.detach()
    if flat.numel() > _SMALL:
        flat = flat.reshape(-1)
        exact = eager or flat.is_cpu
        flat = flat.contiguous().view(_INTEGERS[flat.element_size()]) if exact else flat.float()
        whole = len(flat) // _ROW * _ROW
        rows = flat[:whole].view(-1, _ROW)
        flat = torch.cat([*(rows.sum(dim, dtype=flat.dtype) for dim in (0, 1)), flat[whole:]])
    on_host = flat.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return zlib.crc32(on_host.view(torch.uint8).numpy().data)


def differing(group: Group, checksums: Sequence[int], name: str) -> dict[int, int]:
    """For each index at which the ranks' `checksums` differ, the first rank that is unlike rank 0.

    Every rank gives as many, and gets the same answer.
    """
    with uncounted(group):
        everyone = group.all_gather(torch.tensor(checksums).to(group.device), name=name).cpu()
    unlike = everyone != everyone[0]
    indices = unlike.any(dim=0).nonzero().flatten().tolist()
    return {index: int(unlike[:, index].nonzero()[0]) for index in indices}


@contextlib.contextmanager
def uncounted(group: Group) -> Iterator[None]:
    """Keep a check's few bytes out of `bytes_sent`, which measures an algorithm's payload."""
    before = group.bytes_sent
    try:
        yield
    finally:
        group.bytes_sent = before
