"""What the loop's services call. `Backend` implements and documents it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from samestep.data import Batches, LoaderSource
from samestep.distributed.collectives import Group
from samestep.state.slots import Slot


class Runner(Group):
    """The part of `Backend` that this package uses."""

    name: str
    capabilities: Any

    @abstractmethod
    def tensor(self, data: Any, dtype: torch.dtype | None = None) -> Tensor: ...

    @abstractmethod
    def zeros(self, shape: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def scalars(self, values: Sequence[float], dtype: torch.dtype) -> list[Tensor]: ...

    @abstractmethod
    def to_host(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def step(self, function: Callable[..., Any]) -> Callable[..., Any]: ...

    @abstractmethod
    def batches(
        self, make_loader: LoaderSource, steps: int | None, *, sharded: bool
    ) -> Batches: ...

    @abstractmethod
    def loop_body(self, length: Callable[[], int | None]) -> Any: ...

    @abstractmethod
    def on_host(self, function: Callable[..., object], /, *args: Any) -> None: ...

    @abstractmethod
    def allocate(self, slot: Slot, param: Tensor) -> Tensor: ...

    @abstractmethod
    def assign(self, tensor: Tensor, value: Tensor) -> None: ...

    @abstractmethod
    def initializing(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def adopt(self, optimizer: Any) -> None: ...

    @abstractmethod
    def device_generator(self) -> Any: ...

    @abstractmethod
    def check_shared_loader(self, make_loader: LoaderSource) -> None: ...

    @abstractmethod
    def trace_id(self) -> object: ...
