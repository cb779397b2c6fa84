"""Makes constants of the tensors that a step takes from the host, and checks that they are.

Uploaded, such a tensor would be an input that nothing feeds.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import zlib
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any

import cerebras.pytorch as cstorch
import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from samestep.quirks.findings import CEREBRAS, Finding
from samestep.quirks.host_tensors import Use, Varying, frozen_input
from samestep.quirks.mends import is_suspended
from samestep.quirks.mends.detours import unseen
from samestep.quirks.mends.recomputation import Resumable
from samestep.utils.callers import Site, calling_site
from samestep.utils.trees import map_tensors, tensors_in

_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
_MOVES = ("to", "type_as")
_REHEARSAL_SECONDS = 1800


class HostConstants(Resumable):
    """Watches one trace.

    Args:
        varying: tensors that are known to differ from step to step.
        left_over: in a rehearsal, the tensors that the step before made.

    Attributes:
        values: for each line, a digest of each tensor that it took from the host.
        refused: the lines that took one that varies.
    """

    def __init__(self, varying: object, left_over: Container[Tensor] = ()) -> None:
        super().__init__()
        self.values: defaultdict[Site, list[Hashable]] = defaultdict(list)
        self.refused: list[Site] = []
        self._varying = Varying()
        self._varying.add([tensor for tensor in tensors_in(varying) if tensor.is_cpu])
        self._made, self._used = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        self._left_over = left_over
        self._older: list[Use] = []  # of the host's tensors
        self._kept: list[Use] = []  # of those that the step before left on the device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            return func(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        for tensor in tensors:
            self._note_use(tensor)
        if _reaches_device(name, args, kwargs, tensors):
            result = self._on_device(name, func, args, kwargs, tensors)
        elif all(tensor.is_cpu for tensor in tensors):
            result = self._varying.call(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        given = set(map(id, tensors))
        self._made.update(
            {tensor: None for tensor in tensors_in(result) if id(tensor) not in given}
        )
        return result

    def _note_use(self, tensor: Tensor) -> None:
        if tensor in self._made or tensor in self._used or is_suspended():
            return
        if tensor.is_cpu or tensor in self._left_over:
            self._used[tensor] = None
            (self._older if tensor.is_cpu else self._kept).append(Use.of(tensor))

    def _on_device(
        self, name: str, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        if any(tensor.is_cpu and tensor in self._varying for tensor in tensors):
            self.refused.append(calling_site())
        if name in _FROM_DATA and all(t.is_cpu for t in tensors[name == "new_tensor" :]):
            with unseen():
                host = func(*args, **kwargs | {"device": "cpu"})
            if (constant := self._constant(host)) is not host:
                return constant.requires_grad_() if kwargs.get("requires_grad") else constant
        elif name in _MOVES and args[0].is_cpu:  # cast first, since the wafer has no float64
            dtypes = (getattr(arg, "dtype", arg) for arg in (*args[1:], *kwargs.values()))
            dtype = next((d for d in dtypes if isinstance(d, torch.dtype)), args[0].dtype)
            with unseen():
                host = args[0].to(dtype)
            args = (self._constant(host), *args[1:])
        else:
            if name in ("__getitem__", "__setitem__"):
                args = (args[0], _with_tensors(args[1]), *args[2:])
            if any(tensor.is_cpu for tensor in tensors_in((args, kwargs))):
                args, kwargs = map_tensors(self._constant, (args, kwargs))
        return func(*args, **kwargs)

    def _constant(self, tensor: Tensor) -> Tensor:
        """`tensor` on the device. One number is left to the vendor, which does the same with it."""
        if not (tensor.is_cpu and tensor.numel()):
            return tensor
        with unseen():
            host = tensor.detach().clone(memory_format=torch.contiguous_format)
            digest = (
                host.shape,
                host.dtype,
                zlib.crc32(host.view(-1).view(torch.uint8).numpy().data),
            )
            sent = host.int() if host.dtype is torch.bool else host  # bools would crash it
        if tensor.ndim or not is_suspended():  # an update's own numbers are checked by the engine
            self.values[calling_site()].append(digest)
        if not tensor.ndim:
            return tensor
        constant: Tensor = cstorch.make_constant(sent)
        return constant.to(tensor.dtype)

    def touched(self) -> list[Tensor]:
        """The tensors that were made or changed under this watch, and still exist."""
        changed = (use.tensor() for use in self._older if use.is_outdated)
        return [*self._made.keys(), *(tensor for tensor in changed if tensor is not None)]

    def end_step(self) -> None:
        """Go on watching those of the host's tensors that the step itself has left as they were."""
        self._older = [use for use in self._older if self.values and not use.is_outdated]

    def changed_since(self) -> list[Finding]:
        """For each tensor that the step used, and that has since been changed or replaced."""
        return [frozen_input(use.site) for use in self._older if use.is_outdated]

    def rehearse(self, step: Callable[[], object], inputs: object) -> list[Finding]:
        """Run `step` again in a copy of the process, and find the constants that differ."""
        if not self.values:
            return []

        def differences() -> list[Site]:
            with HostConstants(inputs, self._made) as again:
                step()
            return again.differing_from(self)

        if isinstance(answer := _in_a_fork(differences), str):
            return [_unconfirmed(next(iter(self.values)), answer)]
        return list(map(frozen_input, answer))

    def differing_from(self, first: HostConstants) -> list[Site]:
        # A step may keep what it has moved, as long as it then leaves that alone.
        kept = (use for use in self._kept if use.is_outdated)
        differ = (s for s, new in self.values.items() if not _is_part(new, first.values.get(s, [])))
        return [*(use.site for use in kept), *differ]


def _unconfirmed(site: Site, error: str) -> Finding:
    reason = (
        "The step takes a tensor from the host, which a wafer keeps as a constant. It failed when "
        f"it was called a second time to see whether that tensor changes: {error}"
    )
    fix = "Make the tensor with `device=`, or as a buffer of the model. `strict` runs every step."
    return Finding("host-tensor", *site, reason, fix, (CEREBRAS,))


def _is_part(digests: list[Hashable], whole: Iterable[Hashable]) -> bool:
    remaining = iter(whole)
    return all(digest in remaining for digest in digests)


def _reaches_device(name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
    """Whether the call's result is on the device."""
    places = (kwargs.get("device"), *(args[1:2] if name in _MOVES else ()))
    for place in (getattr(place, "device", place) for place in places):
        if isinstance(place, str | torch.device):
            return torch.device(place).type == "lazy"
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return any(not tensor.is_cpu for tensor in (tensors[:1] if writes else tensors))


def _with_tensors(index: Any) -> Any:
    """`index`, with host tensors in place of the lists and arrays that torch would upload."""
    if isinstance(index, list) and not all(isinstance(part, int | np.integer) for part in index):
        index = tuple(index) if len(index) < 32 else index  # as torch reads it
    parts = index if isinstance(index, tuple) else (index,)
    with unseen():
        return tuple(
            torch.as_tensor(part)
            if isinstance(part, list | range | np.ndarray) and len(part)
            else part
            for part in parts
        )


def _in_a_fork(function: Callable[[], list[Site]]) -> list[Site] | str:
    """What `function` returns there, or else its error. What it prints is dropped."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_REHEARSAL_SECONDS)
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            with open(writing, "wb") as pipe:
                try:
                    pickle.dump(function(), pipe)
                except Exception as error:  # the step's own, of any kind
                    pickle.dump(repr(error)[:300], pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)
    return pickle.loads(answer) if answer else "it crashed."
