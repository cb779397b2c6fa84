"""Finds the tensors that a traced step updates and the vendor would not carry.

The IR cannot tell: such an update is dead code, and the tracer drops it without a word.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from cerebras.pytorch.lib import cerebras_pytorch_lib
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from samestep.utils.callers import Site, calling_site
from samestep.utils.torch_internals import version_of
from samestep.utils.trees import tensors_in

_OVERWRITES = ("copy_", "fill_", "zero_")


class _TensorRead(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    memory: int
    site: Site


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata  # noqa: SLF001


class UpdateWatch(TorchFunctionMode):
    """Records each tensor from before the step whose value the step reads.

    Args:
        exempt: the batch, and the state that the vendor holds as the step begins.
    """

    def __init__(self, exempt: object) -> None:
        super().__init__()
        self._exempt = list(tensors_in(exempt))
        self._seen = WeakTensorKeyDictionary()
        self._reads: list[_TensorRead] = []
        # The tracer numbers its tensors as it makes them, in TorchScript too.
        self._first_new = cerebras_pytorch_lib.get_unique_id(torch.zeros(1, device="lazy"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_attribute = name == "__get__" and getattr(func.__self__, "__name__", "") != "data"
        for tensor in () if is_attribute else tensors_in((args, kwargs)):
            if tensor not in self._seen:
                self._seen[tensor] = None
                if not (name in _OVERWRITES and tensor is args[0]) and self._is_older(tensor):
                    facts = version_of(tensor), _memory(tensor), calling_site()
                    self._reads.append(_TensorRead(weakref.ref(tensor), *facts))
        result = func(*args, **kwargs)
        self._seen.update(dict.fromkeys(tensors_in(result)))
        return result

    def _is_older(self, tensor: Tensor) -> bool:
        return (
            _predates_step(tensor) and cerebras_pytorch_lib.get_unique_id(tensor) < self._first_new
        )

    def constants(self, carried: object) -> list[Site]:
        """Where the step first read each tensor from before it that the vendor does not hold."""
        safe = self._safe(carried)
        return [read.site for read in self._reads if read.memory not in safe]

    def _safe(self, carried: object) -> set[int]:
        tensors = (*self._exempt, *tensors_in(carried))
        return {_memory(tensor) for tensor in tensors if tensor.device.type == "lazy"}

    def lost(self, carried: object) -> Iterator[Site]:
        """Where the step first read each that it then changed or replaced."""
        safe = self._safe(carried)
        for reference, version, memory, site in self._reads:
            tensor = reference()
            changed = tensor is None or version_of(tensor) != version or not _predates_step(tensor)
            if changed and memory not in safe:
                yield site


def _predates_step(tensor: Tensor) -> bool:
    if tensor.device.type != "lazy" or torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # noqa: SLF001
        return False
    return bool(cerebras_pytorch_lib.has_backend_data(tensor))
