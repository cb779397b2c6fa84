"""The three primitives that a vendor supplies, from which `Group` builds every collective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Transfer:
    """A primitive that has been started.

    Attributes:
        output: holds the result once `wait` has returned True.
        wait: blocks for at most so many seconds, and says whether the transfer is over.
    """

    output: Tensor
    wait: Callable[[float], bool] = lambda seconds: True


class Transport(ABC):
    """Moves tensors between the ranks of one group.

    Every tensor that it is given is flat, contiguous and not empty, and the group has
    several ranks. `name` is the same on all of them.
    """

    # Hooks, all of them

    rank: int
    size: int
    #: What `sum` accepts. `Group` widens anything else to float32 or int32.
    sum_dtypes = frozenset({torch.float16, torch.float32, torch.float64, torch.int32, torch.int64})

    @abstractmethod
    def sum(self, tensor: Tensor, name: str) -> Transfer:
        """Add up all ranks' tensors. It may overwrite `tensor`."""

    @abstractmethod
    def gather(self, tensor: Tensor, name: str) -> Transfer:
        """Concatenate all ranks' tensors, of any dtype, in rank order."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int, name: str) -> Transfer:
        """Give every rank the tensor of rank `source`, of any dtype. It may overwrite `tensor`."""

    @abstractmethod
    def subgroup(self, partition: Sequence[Sequence[int]]) -> Transport:
        """The transport of this rank's subgroup. Every rank calls it with the same partition."""

    def sum_scatter(self, tensor: Tensor, name: str) -> Transfer:
        """`sum`, keeping this rank's equal share. Override it if the vendor has one."""
        whole = self.sum(tensor, name)
        return Transfer(whole.output.chunk(self.size)[self.rank], whole.wait)

    def all_to_all(
        self, tensor: Tensor, sent: Sequence[int], received: Sequence[int], name: str
    ) -> Transfer:
        """Send so many of these bytes to each rank in turn, and join so many from each.

        It is optional, and any count may be 0. With it, `shard_state` runs a rule that needs
        whole matrices on one rank for each, and without it on all.
        """
        raise NotImplementedError

    def barrier(self, device: torch.device, name: str) -> Transfer:
        """A transfer whose output can be read only after all ranks have started it."""
        return self.sum(torch.zeros(1).to(device), name)

    # An optional key-value store. It works when collectives do not, so errors can name a lost rank.

    def post_note(self, key: str, note: str) -> None:  # noqa: B027 (optional)
        """Leave `note` where other ranks can read it."""

    def read_note(self, key: str) -> str | None:
        """The last note posted under `key`, if any."""
        return None


def sum_scatter_by_all_to_all(transport: Transport, tensor: Tensor, name: str) -> Transfer:
    """`Transport.sum_scatter`, with each rank adding up its own share."""
    output = tensor.new_empty(len(tensor) // transport.size)
    shares = [output.nbytes] * transport.size
    moved = transport.all_to_all(as_bytes(tensor), shares, shares, name)
    rows = moved.output.view(tensor.dtype).view(transport.size, -1)

    def wait(seconds: float) -> bool:
        if done := moved.wait(seconds):
            torch.sum(rows, 0, out=output)
        return done

    return Transfer(output, wait)


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat tensor's memory, for vendors that move only a few dtypes."""
    return tensor.view(torch.uint8)
