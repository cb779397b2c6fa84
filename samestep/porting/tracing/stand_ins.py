"""Shows the original the user's own parameters, while stand-in tensors supply their values."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samestep.utils.callers import VENDOR_FOLDERS

_GROUPING = "_group_tensors_by_device_and_dtype"  # takes tensors, but bypasses the modes


class StandIns(TorchFunctionMode):
    """A parameter keeps its identity, class and attributes. Every operation gets its stand-in."""

    def __init__(self, params: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> None:
        super().__init__()
        self._stand_ins = dict(zip(map(id, params), stand_ins, strict=True))
        self._params = dict(zip(map(id, stand_ins), params, strict=True))
        # A vendor's `prepare` may have given them a class whose methods assume its device.
        self._vendors = [(param, type(param)) for param in params if _is_a_vendors(type(param))]

    def call(self, function: Callable[[], Any]) -> Any:
        grouping, thread = getattr(torch._C, _GROUPING), threading.get_ident()  # noqa: SLF001

        def grouped(*args: Any) -> Any:
            return grouping(*(self._swapped(args) if threading.get_ident() == thread else args))

        setattr(torch._C, _GROUPING, grouped)  # noqa: SLF001
        try:
            for param, _ in self._vendors:
                param.__class__ = torch.nn.Parameter
            with self:
                return function()
        finally:
            for param, cls in self._vendors:
                param.__class__ = cls
            setattr(torch._C, _GROUPING, grouping)  # noqa: SLF001

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: self._swapped(value) for name, value in (kwargs or {}).items()}
        result = func(*self._swapped(args), **named)
        return self._params.get(id(result), result)

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        return self._stand_ins.get(id(value), value)


def _is_a_vendors(cls: type) -> bool:
    return f"{os.sep}{cls.__module__.partition('.')[0]}{os.sep}" in VENDOR_FOLDERS
