"""Tells host tensors from device tensors, on a machine where both are on the CPU.

A tensor is on the host if it was made without a device or for "cpu", or only from such
tensors. Any other is on the device, including all that were made before anyone watched.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from samestep.quirks.host_tensors import HOST_DEVICE, NoMemory, memory_of
from samestep.utils.trees import tensors_in

Location = Literal["host", "device"]


class Placement:
    """Remembers which tensors are on the host."""

    def __init__(self) -> None:
        self._host: weakref.WeakSet[object] = weakref.WeakSet()

    def is_on_host(self, tensor: Tensor) -> bool:
        return bool(self._host) and memory_of(tensor) in self._host

    def put_on_host(self, result: object) -> None:
        self._host.update({memory_of(tensor) for tensor in tensors_in(result)} - {NoMemory})

    def put_on_device(self, tensor: Tensor) -> None:
        self._host.discard(memory_of(tensor))

    def asked_for(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Location | None:
        """Where a call says that its result belongs, if it says."""
        if function is Tensor.cpu:
            return "host"
        device = kwargs.get("device")
        if device is None and function in (Tensor.to, Tensor.type_as) and len(args) > 1:
            device = args[1]
        if isinstance(device, Tensor):
            return "host" if self.is_on_host(device) else "device"
        if isinstance(device, str) or device is HOST_DEVICE:
            return "host"
        return "device" if isinstance(device, torch.device) else None
