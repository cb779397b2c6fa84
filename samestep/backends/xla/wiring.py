"""Keeps torch_xla from running one graph in place of another (pytorch/xla 8353).

Its cache hashes a graph as a tree, whose inputs it knows only by their shapes. So after
`a * b, a + c, b + c`, it runs the same program for `a * b, b + c, a + c`. We follow which tensor
each call of a step is given, and add to the graph one empty output whose shape is a hash of that.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from samestep.quirks.mends.recomputation import Resumable
from samestep.utils.modes import above, pushed

_XLAC = torch_xla._XLAC  # noqa: SLF001
_READS = {
    *("item", "tolist", "cpu", "to", "equal", "allclose"),
    *("__bool__", "__float__", "__int__", "__index__", "__repr__", "__format__"),
}


class Wiring(TorchFunctionMode):
    """The dataflow of the graph being recorded. Tensors are numbered as they first appear."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._numbers: dict[int, tuple[int, weakref.ref[Tensor]]] = {}
        self._edges: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name in _READS:
            self._before_read(func, args, kwargs or {})
        result = func(*args, **kwargs) if kwargs else func(*args)
        if _is_on_xla(args[:1] if result is None else result):  # the host's work may differ by rank
            self._edges.append(_digest(name))  # `rsub` swaps operands too
            self._connect(args)
            if kwargs:
                self._connect(list(kwargs.values()))
            self._connect((result,))
        return result

    @property
    def has_calls(self) -> bool:
        """Whether a call has taken or made a tensor since the last graph ran."""
        return bool(self._edges)

    @property
    def digest(self) -> int:
        return hash(tuple(self._edges))  # of integers, so every process gets the same

    @contextlib.contextmanager
    def updating(self, optimizer: Any) -> Iterator[None]:
        """Around an update by rules. Its many calls follow from its parameters, so skip them."""
        modes = _get_current_function_mode_stack()
        with above(0), contextlib.ExitStack() as block:
            if self in modes:
                for group in optimizer.param_groups:
                    self._connect([param for param in group["params"] if param.grad is not None])
            for mode in modes:
                if not isinstance(mode, Wiring | Resumable):
                    block.enter_context(pushed(mode))
            yield

    @contextlib.contextmanager
    def marked(self) -> Iterator[None]:
        """Around the sync that runs the graph."""
        marks = [self._mark()] if self._edges else []
        yield
        marks.clear()
        self._numbers.clear()
        self._edges.clear()

    def _connect(self, values: Sequence[Any]) -> None:
        numbers, edges = self._numbers, self._edges
        for value in values:
            if isinstance(value, Tensor):
                known = numbers.get(id(value))
                if known is None or known[1]() is not value:  # an id may be used again
                    known = numbers[id(value)] = len(edges), weakref.ref(value)
                edges.append(known[0])
            elif type(value) in (tuple, list):
                self._connect(value)
            elif type(value) is str:  # and so may an equation
                edges.append(_digest(value))

    def _mark(self) -> Tensor:
        digest = self.digest
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            return torch.zeros(0, digest % 2**31, (digest >> 31) % 2**31, device=self._device)

    def _before_read(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A read runs a graph of its own, which needs the mark too."""
        if func.__name__ == "to" and not any(map(_is_host, (*args[1:], *kwargs.values()))):
            return
        pending = [arg for arg in args if type(arg) is Tensor and arg.device.type == "xla"]
        if pending and any(_XLAC._check_tensor_need_materialization(pending)):  # noqa: SLF001
            _XLAC._xla_sync_multi([*pending, self._mark()], [], True, False)  # noqa: SLF001


#: Each replica has a device of its own.
wiring_on = functools.cache(Wiring)


@functools.lru_cache(maxsize=4096)
def _digest(text: str) -> int:
    return zlib.crc32(text.encode())


def _is_on_xla(value: object) -> bool:
    if isinstance(value, Tensor):
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            return bool(value.is_xla)  # type: ignore[attr-defined]
    return isinstance(value, tuple | list) and any(map(_is_on_xla, value))


def _is_host(value: object) -> bool:
    return value.is_cpu if isinstance(value, Tensor) else str(value) == "cpu"
