"""Which of the host's tensors may be constants of a wafer's graph. Cerebras and strict agree."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.quirks.findings import CEREBRAS, Finding
from samestep.utils.callers import Site, calling_site
from samestep.utils.torch_internals import version_of
from samestep.utils.trees import tensors_in

#: What `.device` gives for a host tensor on `strict`: equal to any CPU device, but not identical.
HOST_DEVICE = torch.device("cpu")


def memory_of(tensor: Tensor) -> object:
    """What a tensor shares with its views. It can be the key of a weak dictionary."""
    with torch._C.DisableTorchFunction():  # noqa: SLF001
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # noqa: SLF001
            tensor = torch._C._functorch.get_unwrapped(tensor)  # noqa: SLF001
        return tensor.untyped_storage() if tensor.layout is torch.strided else NoMemory


class NoMemory:
    """A sentinel for the memory of sparse tensors, which they do not show."""


class Varying:
    """The host tensors that a later step may see with other values, and all made from them."""

    def __init__(self) -> None:
        self._memory: weakref.WeakSet[object] = weakref.WeakSet()

    def add(self, value: object) -> None:
        self._memory.update(map(memory_of, tensors_in(value)))

    def __contains__(self, tensor: Tensor) -> bool:
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            return tensor.requires_grad or (
                bool(self._memory) and memory_of(tensor) in self._memory
            )

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call on the host. Its result varies if an argument does, or if it draws."""
        generator = kwargs.get("generator") or torch.default_generator
        before, result = generator.get_state(), function(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            has_drawn = not before.equal(generator.get_state())
        if has_drawn or any(tensor in self for tensor in tensors_in((args, kwargs))):
            self.add(args[0] if result is None and args else result)  # None from an assignment
        return result


class Use(NamedTuple):
    """A step's use of a tensor that it did not make."""

    tensor: weakref.ref[Tensor]
    version: int | None
    site: Site

    @classmethod
    def of(cls, tensor: Tensor) -> Use:
        return cls(weakref.ref(tensor), _version(tensor), calling_site())

    @property
    def is_outdated(self) -> bool:
        """Whether it has since been changed or dropped."""
        return _version(self.tensor()) != self.version


def _version(tensor: Tensor | None) -> int | None:
    with torch._C.DisableTorchFunction():  # noqa: SLF001
        return None if tensor is None else version_of(tensor)


def frozen_input(site: Site) -> Finding:
    reason = (
        "The step takes a tensor from the host that is random, is trained, or changes between "
        "steps, but a wafer keeps its first value."
    )
    fix = (
        "Draw noise on the device, as `torch.randn_like(x)` does. Pass what changes in the batch, "
        "or make it a parameter or a buffer of the model, before `prepare`."
    )
    return Finding("host-tensor", *site, reason, fix, (CEREBRAS,))
