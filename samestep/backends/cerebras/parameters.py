"""Has the vendor's parameters and buffers behave as torch's do, inside a step.

Its `detach()` returns the parameter itself, so gradients pass through it, and its `to` ignores a
dtype that comes with a device.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from cerebras.pytorch.backend import current_backend_impl
from cerebras.pytorch.nn.parameter import _WrapperTensorMixin
from torch import Tensor

from samestep.quirks.findings import ValueNeeded
from samestep.utils.callers import calling_site


def _is_traced(tensor: Tensor) -> bool:
    return tensor.device.type == "lazy" and current_backend_impl().is_tracing


@functools.cache
def mend_parameters() -> None:
    """For the rest of the process."""
    vendors_to, vendors_deepcopy = _WrapperTensorMixin.to, _WrapperTensorMixin.__deepcopy__

    def detach(self: Tensor) -> Tensor:
        stops_gradients = self.requires_grad and torch.is_grad_enabled() and _is_traced(self)
        return Tensor.detach(self) if stops_gradients else self

    def to(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _is_traced(self):
            return vendors_to(self, *args, **kwargs)
        options = {key: value for key, value in kwargs.items() if key != "copy"}
        device = torch._C._nn._parse_to(*args[:1], **options)[0]  # noqa: SLF001
        stays = device is None or device.type == "lazy"
        return (Tensor.to if stays else vendors_to)(self, *args, **kwargs)

    def deepcopy(self: Tensor, memo: dict[int, Any]) -> Any:
        try:
            return vendors_deepcopy(self, memo)
        except RuntimeError:
            if not current_backend_impl().device.config.drop_data:
                raise
        raise ValueNeeded.at(calling_site())

    _WrapperTensorMixin.detach, _WrapperTensorMixin.to = detach, to
    _WrapperTensorMixin.__deepcopy__ = deepcopy
