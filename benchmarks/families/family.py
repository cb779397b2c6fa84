"""What the families of every library have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

ROWS, CLASSES, PIXELS = 3, 3, 32
Batch = dict[str, Tensor]


class Family(NamedTuple):
    """`model` and `batch` draw from torch's generator. The model turns a batch into its loss."""

    library: str
    kind: str
    model: Callable[[], nn.Module]
    batch: Callable[[], Batch]


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Batch], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.model, batch)
