"""Lets `save_pretrained` write a model whose weights the host cannot address."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from samestep.loop.loop_state import preparer_of
from samestep.quirks.findings import ValueNeeded
from samestep.utils.callers import calling_site
from samestep.utils.devices import is_recorded


def host_copy(backend: Any, tensor: Tensor) -> Tensor:
    """A plain tensor or parameter with the value of `tensor`."""
    if not backend.capabilities.numbers:
        raise ValueNeeded.at(calling_site())
    value: Tensor = backend.to_host(tensor)
    return nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value


def serve_save_pretrained(model: nn.Module) -> None:
    """Wrap that method in the classes of `model` and its parts. An attribute would be pickled."""
    for cls in {base for module in model.modules() for base in type(module).__mro__}:
        method = vars(cls).get("save_pretrained")
        if callable(method) and not hasattr(method, "saves_from_host"):
            cls.save_pretrained = _from_host(method)  # type: ignore[attr-defined]


def _from_host(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        backend = preparer_of(model)
        with contextlib.nullcontext() if backend is None else model_on_host(backend, model):
            return method(model, *args, **kwargs)

    vars(save_pretrained)["saves_from_host"] = True
    return save_pretrained


@contextlib.contextmanager
def model_on_host(backend: Any, model: nn.Module) -> Iterator[None]:
    """In the block, `model` has host copies of its tensors, which are tied as those are."""
    places = [
        (members, name, tensor)
        for module in model.modules()
        for members in (module._parameters, module._buffers)  # noqa: SLF001
        for name, tensor in members.items()
        if tensor is not None and is_recorded(tensor)
    ]
    distinct = {id(tensor): tensor for _, _, tensor in places}
    copies: dict[int, Any] = {key: host_copy(backend, tensor) for key, tensor in distinct.items()}
    try:
        for members, name, tensor in places:
            members[name] = copies[id(tensor)]
        yield
    finally:
        for members, name, tensor in places:
            members[name] = tensor  # type: ignore[assignment]
