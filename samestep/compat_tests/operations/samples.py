"""Chooses a few samples of each operator in torch's `op_db`, and the forms to try them in."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from samestep.utils.trees import leaves, map_tensors, tensors_in

_SAMPLES = 6  # of each operator in float32. The first is tried in the other forms too.
_LONG = 640  # elements in a row, whose sum bfloat16 cannot add up
_LARGEST = 100_000  # elements


@dataclass(frozen=True)
class Sample:
    """One call of an operator.

    Attributes:
        form: how it differs from the call in `op_db`: "bfloat16", "in place", "channels last",
            "long" or "far from zero".
        invariant: leaves of the result only what every right answer shares.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    invariant: Callable[[Any], Any]
    form: str = ""

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in((self.args, self.kwargs)))

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)

    def call(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        """The operator's results, with `tensors` in place of the sample's."""
        given = iter(tensors)
        args, kwargs = map_tensors(lambda _: next(given), (self.args, self.kwargs))
        if "device" in kwargs:
            kwargs["device"] = device
        if self.form == "in place":
            args = args[0].clone(), *args[1:]
        elif self.form == "channels last":
            args = args[0].contiguous(memory_format=torch.channels_last), *args[1:]
        result = self.function(*args, **kwargs)
        return list(tensors_in(self.invariant(args[0] if self.form == "in place" else result)))

    def __str__(self) -> str:
        args, kwargs = map_tensors(_Shown, (self.args, self.kwargs))
        shown = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return f"({', '.join(shown)})" + (f", {self.form}" if self.form else "")


class _Shown:
    def __init__(self, tensor: Tensor) -> None:
        self._text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    def __repr__(self) -> str:
        return self._text


def common_operators() -> set[str]:
    """The names of those that models use."""
    return set((files(__package__) / "common.txt").read_text().split())


@functools.cache
def operators() -> dict[str, Any]:
    """Every entry of `op_db`, by name. Importing it changes torch's global settings."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {".".join(filter(None, [op.name, op.variant_test_name])): op for op in op_db}


def samples_of(name: str, seed: int) -> list[Sample]:
    """Samples that differ as much as they can, smallest first. None is given an empty tensor."""
    op = operators()[name]
    dtypes = op.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float32, torch.int64, torch.bool) if d in dtypes), None)
    if dtype is None:
        return []
    chosen = varied_samples(op, dtype, seed, _SAMPLES)
    return sorted([*chosen, *_other_forms(op, chosen, dtypes)], key=lambda sample: sample.size)


def varied_samples(op: Any, dtype: torch.dtype, seed: int, count: int) -> list[Sample]:
    """Up to `count` of an entry's samples. Each adds the most features that those before lack."""
    torch.manual_seed(seed)
    with_gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    candidates = [
        Sample(op.op, (given.input, *given.args), dict(given.kwargs), given.output_process_fn_grad)
        for given in op.sample_inputs("cpu", dtype, requires_grad=with_gradients)
    ]
    candidates = list(filter(_is_plain, candidates))
    random.Random(seed).shuffle(candidates)
    return list(_varied(candidates, count))


def _is_plain(sample: Sample) -> bool:
    dense = all(t.layout is torch.strided and t.numel() and t.is_cpu for t in sample.tensors)
    return dense and sample.size <= _LARGEST


def _varied(candidates: list[Sample], count: int) -> Iterator[Sample]:
    unseen = [(sample, _features(sample)) for sample in candidates]
    for index in range(min(count, len(unseen))):
        best, seen = unseen.pop(max(range(len(unseen)), key=lambda n: len(unseen[n][1])))
        if index >= _SAMPLES and not seen:
            break
        unseen = [(sample, features - seen) for sample, features in unseen]
        yield best


def _features(sample: Sample) -> set[object]:
    """Its arguments, as far as a backend is likely to treat them differently."""

    def coarse(value: object) -> object:
        if isinstance(value, Tensor):
            return value.ndim, value.dtype
        if isinstance(value, int | float) and math.isfinite(value):
            return type(value), min(max(math.ceil(value), -1), 3)
        return repr(value)

    return {(path, coarse(value)) for path, value in leaves((sample.args, sample.kwargs))}


def _changed(sample: Sample, change: Callable[[Tensor], Tensor], form: str) -> Sample:
    """With other values for its first tensor, and for any like that."""

    def changed(tensor: Tensor) -> Tensor:
        if (tensor.shape, tensor.dtype) != (sample.args[0].shape, sample.args[0].dtype):
            return tensor
        return change(tensor.detach()).requires_grad_(tensor.requires_grad)

    args, kwargs = map_tensors(changed, (sample.args, sample.kwargs))
    return replace(sample, args=args, kwargs=kwargs, form=form)


def _other_forms(op: Any, samples: list[Sample], dtypes: set[torch.dtype]) -> Iterator[Sample]:
    def narrowed(tensor: Tensor) -> Tensor:
        half = tensor.detach().bfloat16() if tensor.dtype is torch.float32 else tensor
        return half.requires_grad_(tensor.requires_grad)

    for sample in samples[:1]:
        if torch.bfloat16 in dtypes and any(t.dtype is torch.float32 for t in sample.tensors):
            args, kwargs = map_tensors(narrowed, (sample.args, sample.kwargs))
            yield replace(sample, args=args, kwargs=kwargs, form="bfloat16")
        if op.inplace_variant is not None and isinstance(sample.args[0], Tensor):
            yield replace(sample, function=op.inplace_variant, form="in place")
    if op.supports_autograd and "Ufunc" not in type(op).__name__:  # these show how it adds up
        floats = [s for s in samples if getattr(s.args[0], "dtype", None) is torch.float32]
        # Some of torch's own kernels crash on operands whose sizes no longer fit.
        alike = [s for s in floats if {t.shape for t in s.tensors} == {s.args[0].shape} != {()}]
        for sample in alike[: 2 * (torch.bfloat16 in dtypes)]:
            repeats = [1] * (sample.args[0].ndim - 1) + [
                math.ceil(_LONG / sample.args[0].shape[-1])
            ]
            long = _changed(sample, lambda t, n=repeats: t.sigmoid().repeat(n), "long")  # type: ignore[misc]
            args, kwargs = map_tensors(narrowed, (long.args, long.kwargs))
            yield from filter(_is_plain, [replace(long, args=args, kwargs=kwargs)])
        for sample in floats[:1]:
            yield _changed(sample, lambda t: t / 10 + 1000, "far from zero")
    images = (s for s in samples if isinstance(s.args[0], Tensor) and s.args[0].ndim == 4)
    if (image := next(images, None)) is not None:
        yield replace(image, form="channels last")
