"""The kinds of device that record operations and run them later."""

from __future__ import annotations

from torch import Tensor

RECORDING = ("xla", "lazy")


def is_recorded(tensor: Tensor) -> bool:
    """Whether it is on such a device, where it has no memory to point at."""
    return tensor.device.type in RECORDING
