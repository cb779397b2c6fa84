"""The calls that the vendors are given: the census's, and more dtypes and forms of each."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.compat_tests.operations import samples
from samestep.compat_tests.operations.samples import Sample
from samestep.utils.ops import op_info
from samestep.utils.trees import map_tensors, tensors_in

EXAMPLES = "examples"  # stands among the operators' names for the lines of examples.txt
_ANY_TIE = ("kthvalue", "median", "mode", "nanmedian", "topk")  # torch promises no index
_COUNTS = {torch.float32: 14, torch.int64: 3, torch.bool: 2, torch.bfloat16: 2, torch.float64: 1}


class Probe(NamedTuple):
    """A sample that another version of torch can rebuild.

    Attributes:
        source: a key of `_SOURCES`, which makes a function of `name`.
    """

    source: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    form: str = ""

    def sample(self, invariant: Callable[[Any], Any] = lambda result: result) -> Sample:
        return Sample(
            _SOURCES[self.source](self.name), self.args, self.kwargs, invariant, self.form
        )

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Probe:
        args, kwargs = map_tensors(function, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)


def _over_lists(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        lists = [[arg] if isinstance(arg, Tensor) else arg for arg in args]
        return getattr(torch, f"_foreach_{name}")(*lists, **kwargs)

    return call


def _with_out(name: str) -> Callable[..., Any]:
    def call(*args: Any, outputs: list[Tensor], **kwargs: Any) -> Any:
        out = tuple(output.clone() for output in outputs)
        return getattr(torch, name)(*args, **kwargs, out=out if len(out) > 1 else out[0])

    return call


def _example(code: str) -> Callable[..., Any]:
    return lambda operands: eval(code, {"torch": torch, "F": F, "aten": torch.ops.aten, **operands})


_SOURCES: dict[str, Callable[[str], Any]] = {
    "op_db": lambda name: samples.operators()[name].op,
    "aten": lambda name: functools.reduce(getattr, name.split("."), torch.ops.aten),
    "lists": _over_lists,
    "out": _with_out,
    EXAMPLES: _example,
}


class _Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.calls.append((func, tuple(args), kwargs or {}, result))
        return result


def probes_of(name: str, seed: int) -> Iterator[tuple[Probe, Sample]]:
    """Some of these are forms that torch itself refuses."""
    if name == EXAMPLES:
        yield from _examples()
        return
    op = samples.operators()[name]
    for dtype, count in _COUNTS.items():
        if dtype not in op.supported_dtypes("cpu"):
            continue
        chosen = samples.varied_samples(op, dtype, seed, count)
        for index, sample in enumerate(chosen):
            if name.rpartition(".")[2] in _ANY_TIE and dtype is not torch.float32:
                sample = dataclasses.replace(
                    sample, invariant=lambda result: next(tensors_in(result))
                )
            probe = Probe("op_db", name, sample.args, sample.kwargs)
            more = _other_forms(probe, dtype) if index < 2 - (dtype is not torch.float32) else ()
            for form in (probe, *more):
                is_alike = form.source == "op_db"
                yield form, form.sample(sample.invariant) if is_alike else form.sample()


def _other_forms(probe: Probe, dtype: torch.dtype) -> Iterator[Probe]:
    tensors = probe.sample().tensors
    if dtype is torch.float32 and tensors and tensors[0].ndim == 4:
        yield probe._replace(form="channels last")
    if dtype is torch.float32 and sum(tensor.dtype is dtype for tensor in tensors) > 1:
        for other in (torch.bfloat16, torch.int64):
            yield probe.mapped(lambda t, to=other: t.detach().to(to) if t is tensors[1] else t)  # type: ignore[misc]
    with contextlib.suppress(Exception), _Calls() as seen:
        probe.sample().function(*probe.args, **probe.kwargs)
    if len(seen.calls) != 1 or not tensors or dtype not in (torch.float32, torch.int64, torch.bool):
        return
    op, args, kwargs, result = seen.calls[0]
    name, overload = op_info(op).name, op.__name__.partition(".")[2]
    fits = isinstance(result, Tensor) and result.shape == getattr(args[0], "shape", None)
    if fits and hasattr(getattr(torch.ops.aten, f"{name}_", None), overload):
        yield Probe("aten", f"{name}_.{overload}", args, kwargs, "in place")
    if dtype is torch.float32:
        outputs = {"outputs": list(tensors_in(result))}
        yield Probe("out", name, args, kwargs | outputs).mapped(Tensor.detach)
        yield Probe("lists", name, args, kwargs).mapped(Tensor.detach)
        yield Probe("lists", f"{name}_", args, kwargs, "in place").mapped(Tensor.detach)


def _examples() -> Iterator[tuple[Probe, Sample]]:
    for line in Path(__file__).with_name("examples.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            used = re.findall(r"\w+", line)
            operands = {name: tensor for name, tensor in _operands().items() if name in used}
            probe = Probe(EXAMPLES, line, (operands,), {})
            yield probe, probe.sample()


@functools.cache
def _operands() -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    w, x, y = torch.randn(3, 4, 6, generator=generator)
    rows = torch.tensor(random.Random(0).sample(range(4), 3))
    operands = {"x": x, "y": y, "t": y.sum(), "m": x > 0, "i": (y * 9).long() % 4, "k": rows}
    return {name: tensor.clone() for name, tensor in operands.items()} | {
        "w": w.clone().requires_grad_()
    }
