"""Sorts the calls that a torch function mode sees."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack, handle_torch_function

from samestep.utils.modes import pushed
from samestep.utils.torch_internals import version_of
from samestep.utils.trees import tensors_in


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_READS = _names(
    "item tolist numpy __array__ __repr__ __format__ __bool__ __int__ __float__ __index__ "
    "__complex__ __contains__ equal allclose is_nonzero __reduce_ex__ untyped_storage"
)
_QUESTIONS = _names(
    "size dim ndimension numel nelement __len__ stride storage_offset element_size is_contiguous "
    "is_floating_point is_complex is_inference is_pinned get_device data_ptr result_type __hash__ "
    "register_hook retain_grad _set_grad_enabled"
)
_VIEW_ATTRIBUTES = _names("T mT H mH data real imag")
_ADDITIONS = _names("add_ sub_ __iadd__ __isub__ index_add_ scatter_add_ __setitem__")
_FROM_DATA = _names("tensor as_tensor asarray")
#: These update running statistics, and leave the tensors' versions as they were.
_NORMS = _names("batch_norm instance_norm")


class TorchCall(NamedTuple):
    """One call of a function, a method or an attribute."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str
    tensors: list[Tensor]

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchCall:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            attribute = getattr(function.__self__, "__name__", "")
            name = f".{attribute}" + ("" if name == "__get__" else "=")
        return cls(function, args, kwargs, name, list(tensors_in((args, kwargs))))

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def place(self) -> Any:
        """The device that it names for its result, or a tensor on that, if any."""
        place = self.kwargs.get("device", "cpu" if self.name == "cpu" else None)
        if place is None and self.name in ("to", "type_as") and len(self.args) > 1:
            place = self.args[1]
        return place if isinstance(place, Tensor | str | torch.device) else None

    @property
    def moves_to_the_cpu(self) -> bool:
        place = self.place if self.name in ("to", "cpu") else None
        return place is not None and torch.device(getattr(place, "device", place)).type == "cpu"

    @property
    def is_question(self) -> bool:
        """It needs no value and makes no tensor, as for a shape."""
        if self.name.startswith("."):
            return self.name[1:].removesuffix("=") not in _VIEW_ATTRIBUTES
        return self.name in _QUESTIONS or (self.name == "type" and len(self.args) == 1)

    @property
    def is_read(self) -> bool:
        """It gives Python a value, whatever device it names."""
        return self.name in _READS or (self.name in _FROM_DATA and _lists_tensors(self.args))

    @property
    def is_backward(self) -> bool:
        return self.name == "backward"

    @property
    def is_addition(self) -> bool:
        """It adds to its first argument, as to a running total or a table of results."""
        return self.name in _ADDITIONS

    @property
    def is_in_place(self) -> bool:
        return self.is_addition or (self.name.endswith("_") and not self.name.endswith("__"))

    @property
    def updates_statistics(self) -> bool:
        return self.name in _NORMS


def _lists_tensors(args: tuple[Any, ...]) -> bool:
    return bool(args) and isinstance(args[0], list | tuple) and any(True for _ in tensors_in(args))


def versions_of(tensors: list[Tensor]) -> list[int]:
    with torch._C.DisableTorchFunction():  # noqa: SLF001
        return list(map(version_of, tensors))


def _as_one_call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Show the modes a function whose inner tensors come and go unseen. They stay active in it."""
    modes = _get_current_function_mode_stack()

    def vmap(*args: Any, **kwargs: Any) -> Any:
        if _get_current_function_mode_stack():
            return handle_torch_function(vmap, (), *args, **kwargs)
        with contextlib.ExitStack() as block:
            for mode in modes:
                block.enter_context(pushed(mode))
            return original(*args, **kwargs)

    return vmap(*args, **kwargs)


DETOURS: dict[str, Callable[..., Any]] = {"torch._functorch.apis:vmap_impl": _as_one_call}
