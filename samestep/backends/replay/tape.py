"""The calls of a loop's first iteration, with which each later one is compared."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Hashable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from samestep.backends.replay.calls import TorchCall
from samestep.utils.callers import Site
from samestep.utils.modes import unseen
from samestep.utils.torch_internals import memory_id
from samestep.utils.trees import map_tensors, tensors_in

#: The most elements that a tensor may have, for a wafer to send it unasked at every step.
LARGEST_SENT = 2**22
_PLAIN = (Number, str, torch.dtype, torch.device, torch.memory_format, torch.layout, range)


class TapedCall(NamedTuple):
    """One call of the first iteration.

    Attributes:
        key: all that must be the same in later iterations.
        result: with a meta tensor in place of each tensor.
        returned: for each of those that was an argument, its position among the call's tensors.
    """

    key: Hashable
    site: Site
    result: Any
    returned: dict[int, int]


class CallTape:
    """Labels each tensor of an iteration by the call that made it, so that calls can be compared.

    Attributes:
        position: how many calls this iteration has made.
        required: how many of them every iteration must make, since they change what is carried.
        stateful: how many it takes to pass the last call that uses what is carried.
    """

    def __init__(self, is_on_host: Callable[[Tensor], bool]) -> None:
        self.calls: list[TapedCall] = []
        self.position = self.required = self.stateful = 0
        self._sent: dict[Hashable, int] | None = None  # each with the calls that make its value
        self._changed: dict[int, int] = {}  # the same, by memory
        self._is_on_host = is_on_host
        self._labels, self._fresh = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._older, self._serials = WeakIdKeyDictionary(), itertools.count()
        self._scalars: list[Tensor] = []

    @property
    def is_recording(self) -> bool:
        return self._sent is None

    def rewind(self, batch: Any) -> None:
        self.position, self._labels, self._fresh = 0, WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.label(batch, "batch")

    def label(self, result: Any, call: Hashable) -> None:
        for number, tensor in enumerate(tensors_in(result)):
            self._labels.setdefault(tensor, (call, number))

    def label_gradient(self, gradient: Tensor, leaf: Tensor) -> None:
        self._labels[gradient] = "grad", self._describe(leaf)

    def has_made(self, tensor: Tensor) -> bool:
        """Whether `tensor` is of this iteration."""
        return tensor in self._labels

    def is_batch(self, tensor: Tensor) -> bool:
        return bool(self._labels.get(tensor, "?")[0] == "batch")

    def has_met(self, tensor: Tensor) -> bool:
        """Whether a call has taken `tensor`, which is older than the iteration."""
        return tensor in self._older

    def key(self, name: Hashable, arguments: Any) -> Hashable:
        with unseen():
            modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
            return name, self._describe(arguments), modes

    def identities(self, arguments: Any) -> Hashable:
        """Which tensors these are, whatever their shapes."""
        with unseen():
            return tuple(self._labels.get(t) or self._describe(t) for t in tensors_in(arguments))

    def expects(self, key: Hashable) -> TapedCall | None:
        """The first iteration's call at this point, if that was the same."""
        taped = self.calls[self.position] if self.position < len(self.calls) else None
        return taped if taped is not None and taped.key == key else None

    def record(self, key: Hashable, site: Site, call: TorchCall | None, result: Any) -> None:
        inputs = {id(tensor): number for number, tensor in enumerate(call.tensors if call else ())}
        tensors = enumerate(tensors_in(result))
        returned = {number: inputs[id(t)] for number, t in tensors if id(t) in inputs}
        with unseen():
            self.calls.append(TapedCall(key, site, map_tensors(stand_in, result), returned))
            for tensor in tensors_in(result):
                if id(tensor) in inputs or self._is_on_host(tensor):
                    continue
                if tensor._base is None and call and call.name not in ("detach", ".data"):  # noqa: SLF001
                    self._fresh[tensor] = None
                if tensor.ndim == 0:  # a later iteration may add it to a total that is on the host
                    self._scalars.append(tensor)

    def advance(self, call: TorchCall | None, result: Any) -> None:
        """Pass the call that gave `result`."""
        inputs = set(map(id, call.tensors if call else ()))
        for number, tensor in enumerate(tensors_in(result)):
            if id(tensor) not in inputs and not self._is_on_host(tensor):
                self._labels.setdefault(tensor, (self.position, number))
        self.position += 1

    def require_all(self) -> None:
        """The latest call has changed something that is carried."""
        self.required = self.stateful = len(self.calls)
        self._scalars.clear()

    def note_changes(self, tensors: list[Tensor]) -> None:
        """The latest call has changed these in place."""
        self._changed |= dict.fromkeys(map(memory_id, tensors), len(self.calls))
        if not all(tensor in self._fresh for tensor in tensors):  # one may be carried
            self.require_all()

    def is_sent(self, label: Hashable) -> bool:
        """Whether the step sends that tensor, with the value that it has at this point."""
        return self._sent is not None and self._sent.get(label, math.inf) <= self.position

    def held(self) -> list[tuple[Tensor, Hashable]]:
        """This iteration's tensors that something still refers to, apart from gradients."""
        return [(tensor, label) for tensor, label in self._labels.items() if label[0] != "grad"]

    def seal(self, wanted: object) -> None:
        """End the recording. The step sends what is `wanted`, and all that is held and small."""
        asked = set(map(id, tensors_in(wanted)))
        with unseen():
            self._sent = {
                label: self._changed.get(memory_id(tensor), 0)
                for tensor, label in self.held()
                if tensor.numel() <= LARGEST_SENT or id(tensor) in asked
            }

    def release(self) -> None:
        self._scalars.clear()

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            if value in self._labels:
                return self._labels[value], value.shape, value.dtype
            if self._is_on_host(value):
                flat = value.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
                return value.shape, value.dtype, zlib.crc32(flat.view(torch.uint8).numpy().data)
            if value not in self._older:
                self._older[value] = next(self._serials)
            return self._older[value], value.requires_grad
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        if isinstance(value, Mapping):
            value = list(value.items())
        if isinstance(value, list | tuple):
            return tuple(map(self._describe, value))
        if isinstance(value, np.ndarray):
            return value.shape, zlib.crc32(value.tobytes())
        is_plain = isinstance(value, (*_PLAIN, np.generic))
        return repr(value) if is_plain else getattr(value, "__qualname__", type(value).__name__)


def stand_in(tensor: Tensor) -> Tensor:
    """A tensor like this one that has no values, and belongs to no graph."""
    with torch.inference_mode(False):
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return empty.requires_grad_(tensor.requires_grad)
