"""Judges one call by its own inputs, in a process that no backend has touched."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import math
import os
import pickle
import pkgutil
import socket
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.compat_tests.comparing.rounding import JITTER, jittered
from samestep.utils.trees import map_tensors, tensors_in

#: For results of 32 bits or more, and of 16: the epsilons of the largest element that always pass,
#: and how many times further than torch's own kernel, or perturbed inputs, move the result.
_WIDE, _HALF = (32, 4), (2, 3)
_HUGE = 1e30


@dataclass
class JudgedCall:
    """A call with its tensors on the host.

    Attributes:
        path: such as "torch.nn.functional.gelu".
        autocast: the dtype that it may compute in.
        cotangents: for a backward pass, by the index among the call's results.
        wanted: the indices among its tensors of those that get gradients, or that it changes.
    """

    path: str
    args: Any
    kwargs: dict[str, Any]
    autocast: torch.dtype | None = None
    cotangents: dict[int, Tensor] | None = None
    wanted: tuple[int, ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in((self.args, self.kwargs, self.cotangents)))

    @property
    def is_unordered(self) -> bool:
        """Whether it lets the device choose the order of its results."""
        is_sorted = self.kwargs.get("sorted", self.args[4] if len(self.args) > 4 else True)
        return self.path.endswith(".topk") and not is_sorted

    def mapped(self, function: Callable[[Tensor], Any]) -> JudgedCall:
        """With other tensors. One that is given twice stays one."""
        others = {id(tensor): tensor for tensor in self.tensors}
        others = {key: function(tensor) for key, tensor in others.items()}
        parts = map_tensors(lambda t: others[id(t)], (self.args, self.kwargs, self.cotangents))
        return replace(self, args=parts[0], kwargs=parts[1], cotangents=parts[2])

    def run(self, function: Callable[..., Any]) -> list[Tensor]:
        """Its results, or in a backward pass the gradients."""
        if self.cotangents is None:
            return list(tensors_in(function(*self.args, **self.kwargs)))
        inputs = self.tensors
        leaves = [inputs[index].requires_grad_() for index in self.wanted]
        call = self.mapped(lambda t: t.clone() if t is inputs[0] else t)  # which it may change
        result = function(*call.args, **call.kwargs)
        results = list(tensors_in(call.args[:1] if result is None else result))
        outputs = [results[index] for index in self.cotangents]
        pairs = zip(self.cotangents.values(), outputs, strict=True)
        weights = [weight.to(output.dtype) for weight, output in pairs]
        return list(torch.autograd.grad(outputs, leaves, weights, materialize_grads=True))


class Ruling(NamedTuple):
    """Against the result at this `position`. `error` and `allowed` are relative to `scale`."""

    call: JudgedCall
    position: int
    error: float
    allowed: float
    scale: float
    expected: Tensor


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:  # torch's own would copy each tensor twice
        if not isinstance(value, Tensor):
            return NotImplemented
        order = sorted(
            range(value.ndim), key=value.stride().__getitem__, reverse=True
        )  # keeps its layout
        dense = value.detach().resolve_conj().resolve_neg().permute(order).contiguous()
        raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _unpacked, (raw, value.dtype, tuple(dense.shape), order)


def _unpacked(raw: Any, dtype: torch.dtype, shape: tuple[int, ...], order: list[int]) -> Tensor:
    flat = torch.from_numpy(raw).view(dtype) if len(raw) else torch.empty(0, dtype=dtype)
    return flat.view(shape).permute([order.index(dim) for dim in range(len(order))])


class Referee:
    """Start it before the backend, which may replace torch's kernels for its whole process."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        torch.overrides.resolve_name(torch.add)  # which lists torch's functions, once
        is_server = os.fork() == 0
        (ours if is_server else theirs).close()
        self._file = (theirs if is_server else ours).makefile("rwb")
        if is_server:
            try:
                self._serve()
            finally:
                os._exit(0)

    def send(self, message: object) -> None:
        _Pickler(self._file, 5).dump(message)
        self._file.flush()

    def receive(self) -> Any:
        return pickle.load(self._file)

    def _serve(self) -> None:
        """For each call, say which inputs it changes, or why it cannot be judged. Then rule."""
        warnings.simplefilter("ignore")
        while True:
            sys.path[:], call = self.receive()
            before = torch.get_rng_state()
            try:
                hearing = _Hearing(call)
            except Exception:  # a vendor's own function, or whatever the call raises anyway
                self.send("unknown")
                continue
            if not before.equal(torch.get_rng_state()):
                self.send("random")
                continue
            self.send(call.wanted)
            if (results := self.receive()) is not None:
                self.send(hearing.ruling(results))
            del call, hearing, results


def path_of(func: Any) -> str:
    name: str | None = torch.overrides.resolve_name(func)
    name = name or torch.overrides.resolve_name(inspect.unwrap(func))  # which `run` has patched
    if name is None or not name.startswith("torch."):
        name = f"torch.ops.{name}" if name else f"{func.__module__}.{func.__name__}"
    return name


@functools.cache
def function_at(path: str) -> Callable[..., Any]:
    if path.startswith("torch.ops.") and not path.startswith("torch.ops.aten."):
        importlib.import_module(path.split(".")[2])  # which registers its operators
    function: Callable[..., Any] = pkgutil.resolve_name(path)
    return function


class _Hearing:
    def __init__(self, call: JudgedCall) -> None:
        self._call, self._generator = call, torch.Generator().manual_seed(0)
        self._inputs = call.tensors
        try:
            self._expected = self._results(_widened, first=True)
        except RuntimeError:  # it has no kernel for float64, or its arguments must share a dtype
            self._expected = self._results(torch.clone, first=True)
        dtypes = [call.autocast, *(tensor.dtype for tensor in (*self._inputs, *self._expected))]
        floats = [torch.float32 if d is torch.complex64 else d for d in dtypes if d is not None]
        rounded = (dtype for dtype in floats if dtype in JITTER)
        self._dtype = max(rounded, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    def _results(self, convert: Callable[[Tensor], Tensor], first: bool = False) -> list[Tensor]:
        """Its results and the inputs that it changes, or in a backward pass the gradients."""
        call = self._call.mapped(convert)
        inputs = call.tensors
        versions = [tensor._version for tensor in inputs]  # noqa: SLF001
        results = call.run(function_at(call.path))
        if call.cotangents is not None:
            return results
        results = _in_order(results) if call.is_unordered else results
        if first:
            self._call.wanted = tuple(self._changed(inputs, versions, results))
        return [*results, *(inputs[index] for index in self._call.wanted)]

    def _changed(self, inputs: list[Tensor], versions: list[int], results: Any) -> Iterator[int]:
        for index, (tensor, given) in enumerate(zip(inputs, self._inputs, strict=False)):
            # Batch norm changes its statistics, and not their version.
            is_changed = tensor._version != versions[index] or (  # noqa: SLF001
                tensor.ndim == 1 and not tensor.equal(given.to(tensor.dtype))
            )
            if is_changed and not any(tensor is result for result in results):
                yield index

    def ruling(self, actual: list[Tensor]) -> Ruling | None:
        """None if they are right."""
        if len(actual) != len(self._expected):
            return Ruling(self._call, 0, math.inf, 0, 1, torch.empty(0))
        actual = _in_order(actual) if self._call.is_unordered else actual
        eps = torch.finfo(self._dtype).eps
        roundings, safety = _HALF if eps > 1e-4 else _WIDE
        largest_input = max((tensor.numel() for tensor in self._inputs), default=1)
        for index, (got, want) in enumerate(zip(actual, self._expected, strict=True)):
            scale, error = _largest(want), _error(got, want)
            allowed = 0.0
            if want.is_floating_point() or want.is_complex():
                # A long sum that is added up in order loses more digits.
                length = largest_input / max(want.numel(), 1) if eps < 1e-4 else 1
                allowed = max(roundings, math.sqrt(length)) * eps * scale + torch.finfo().tiny
            if error > allowed:
                with contextlib.suppress(RuntimeError):
                    error = min(error, _error(got, self._natively[index]))
            for other in self._others(want) if error > allowed else ():
                allowed = max(allowed, safety * _error(other[index], want))
                if error <= allowed:
                    break
            if error > allowed:
                scale = scale or _largest(got) or 1
                return Ruling(
                    self._call, index, error / scale, allowed / scale, scale, want.detach()
                )
        return None

    @functools.cached_property
    def _natively(self) -> list[Tensor]:
        dtype = self._call.autocast
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return self._results(torch.clone)

    def _others(self, want: Tensor) -> Iterator[list[Tensor]]:
        """What rounding alone can make of it, which covers poor conditioning and ties."""

        def perturbed(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return _widened(tensor)
            moved = jittered(tensor.double(), self._dtype, self._generator)
            if want.dtype is torch.int64:  # positions, of which any among equal values will do
                moved += moved.abs().max() * 1e-12 * torch.rand_like(moved)
            return moved

        with contextlib.suppress(RuntimeError):
            yield self._natively
        # Each breaks a tie the other way with a chance of a half. A large call has many.
        for _ in range(2 if sum(map(torch.numel, self._inputs)) > 2**20 else 16):
            with contextlib.suppress(RuntimeError):  # the inputs have left its domain
                yield self._results(perturbed)


def _in_order(results: list[Tensor]) -> list[Tensor]:
    return [result.flatten().sort().values for result in results]


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128, copy=True)
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """Pieces that stay in the processor's cache while they are compared."""
    return tensor.detach().reshape(-1).split(2**16) if tensor.numel() else ()


def _largest(tensor: Tensor) -> float:
    """Of the finite elements that are no stand-ins for infinity, as in an attention mask."""
    largest = 0.0
    for part in () if tensor.dtype is torch.bool else _parts(tensor):
        if not (size := float(part.abs().max())) < _HUGE:
            size = float(part.abs().masked_fill(~(part.abs() < _HUGE), 0).max())
        largest = max(largest, size)
    return largest


def _error(got: Tensor, want: Tensor) -> float:
    """The largest difference, which is infinite where only one is NaN."""
    if got.shape != want.shape:
        return math.inf
    wide = torch.promote_types(torch.promote_types(got.dtype, want.dtype), torch.int64)
    largest = 0.0
    for ours, theirs in zip(_parts(got), _parts(want), strict=True):
        gaps = (ours.to(wide) - theirs.to(wide)).abs()
        if not (gap := float(gaps.max())) < _HUGE * 1e-9:
            are_huge = (
                (ours.abs() >= _HUGE) & (theirs.abs() >= _HUGE) & (ours.sgn() == theirs.sgn())
            )
            gaps = gaps.masked_fill(are_huge | (ours.isnan() & theirs.isnan()), 0)
            gap = float(gaps.nan_to_num(math.inf, math.inf).max())
        largest = max(largest, gap)
    return largest
