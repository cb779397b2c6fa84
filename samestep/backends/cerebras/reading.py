"""Serves reads of the wafer's tensors between loops, on which the vendor would crash."""

from __future__ import annotations

import copyreg
import pickle
from typing import Any

import cerebras.pytorch as cstorch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samestep.backends.replay.calls import TorchCall
from samestep.backends.saving import host_copy
from samestep.utils.devices import is_recorded
from samestep.utils.modes import ModeLayer
from samestep.utils.trees import map_tensors


class HostReader(TorchFunctionMode):
    """Gives `.item()`, `.cpu()`, `print` and `torch.save` a host copy. It lasts for the process."""

    def __init__(self, backend: Any) -> None:
        super().__init__()
        self._backend, self._layer = backend, ModeLayer()
        self._layer.enter(self)
        for cls in (Tensor, cstorch.nn.Parameter, cstorch.nn.Buffer):
            copyreg.pickle(cls, self._reduce)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._backend.trace_id() is None:
            call = TorchCall.of(func, args, kwargs or {})
            is_read = call.is_read and call.name != "untyped_storage"  # which the vendor asks for
            if (is_read or call.moves_to_the_cpu) and any(map(is_recorded, call.tensors)):
                args, kwargs = map_tensors(self._value, (args, kwargs))
        return func(*args, **kwargs or {})

    def _value(self, tensor: Tensor) -> Tensor:
        return host_copy(self._backend, tensor).detach() if is_recorded(tensor) else tensor

    def _reduce(self, tensor: Tensor) -> Any:
        is_plain = type(tensor) is Tensor and not is_recorded(tensor)
        plain = tensor if is_plain else host_copy(self._backend, tensor)
        return plain.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
