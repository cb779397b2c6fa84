"""Runs an operator's samples on a backend, through its public interface alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.compat_tests.operations.reference import Reference, results_and_gradients
from samestep.compat_tests.operations.samples import Sample, samples_of
from samestep.processes.child import Lost, forked
from samestep.utils.trees import map_tensors

#: From best to worst. An operator has the worst of its samples'.
VERDICTS = ("untried", "right", "lowers", "dynamic", "slow", "failing", "wrong")

Case = tuple[Sample, Reference]


@dataclass
class OperatorResult:
    """A verdict, with the smallest sample that earned it and the reason."""

    operator: str
    verdict: str
    sample: str = ""
    reason: str = ""


class _Operands(nn.Module):
    """Holds some samples' tensors, so that the backend moves them as it does a model's."""

    def __init__(self, cases: list[Case]) -> None:
        super().__init__()
        self._cases = cases
        for case, (sample, reference) in enumerate(cases):
            for index, tensor in enumerate([*sample.tensors, *reference.cotangents]):
                value = tensor.detach().clone(memory_format=torch.contiguous_format)
                if tensor.requires_grad:
                    self.register_parameter(f"t{case}_{index}", nn.Parameter(value))
                else:
                    self.register_buffer(f"t{case}_{index}", value)

    def forward(self, batch: Tensor) -> list[list[Tensor]]:
        results = []
        for case, (sample, reference) in enumerate(self._cases):
            count = len(sample.tensors)
            held = [getattr(self, f"t{case}_{n}") for n in range(count + len(reference.cotangents))]
            results.append(results_and_gradients(sample, held[:count], held[count:], batch.device))
        return results


def judge(
    backend: Backend, name: str, seed: int, on_sample: Callable[[str], object] = lambda sample: None
) -> OperatorResult:
    """The operator's verdict. `on_sample` hears of each sample first, since it may crash."""
    try:
        cases = [case for s in samples_of(name, seed) if (case := case_of(s, name))]
    except Exception as error:
        return OperatorResult(name, "untried", reason=f"torch cannot make its samples: {error!r}")
    if not cases:
        return OperatorResult(
            name,
            "untried",
            reason="None of its samples is dense, runs on a CPU and gives a tensor.",
        )
    if not backend.capabilities.numbers and attempt(backend, cases)[0] == "lowers":
        return OperatorResult(name, "lowers")  # one trace for all
    worst = OperatorResult(name, "right" if backend.capabilities.numbers else "lowers")
    for sample, reference in cases:
        on_sample(str(sample))
        verdict, reason = attempt(backend, [(sample, reference)])
        if reference.has_dynamic_shape and verdict in ("slow", "failing"):
            verdict = "dynamic"
        if VERDICTS.index(verdict) > VERDICTS.index(worst.verdict):
            worst = OperatorResult(name, verdict, str(sample), reason)
        if verdict == "failing" and not backend.capabilities.numbers:  # it can find nothing worse
            break
    return worst


def case_of(sample: Sample, name: str) -> Case | None:
    """The sample with torch's results, unless torch refuses it or gives no dense tensor."""
    try:
        reference = Reference(sample, uninitialized="empty" in name or "resize" in name)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError):
        return None
    if sample.form == "far from zero" and any((t.abs() > 1e30).any() for t in reference.expected):
        return None  # whether it overflows depends on the order of the operations
    are_dense = (tensor.layout is torch.strided and tensor.numel() for tensor in reference.expected)
    return (sample, reference) if reference.expected and all(are_dense) else None


def attempt(backend: Backend, cases: list[Case]) -> tuple[str, str]:
    """The verdict on `cases` in one step, and its reason."""
    if backend.capabilities.numbers:
        return _run(backend, cases)
    try:  # a failure spoils a tracer's process
        return forked(functools.partial(_run, backend, cases))
    except Lost as crash:
        return "failing", str(crash)


def _run(backend: Backend, cases: list[Case]) -> tuple[str, str]:
    results: list[Any] = []
    stops: set[str] = set()

    def host_counts() -> dict[str, int]:
        counts = {} if backend.inspector is None else backend.inspector.graph_counts()
        return {name: count for name, count in counts.items() if name != "compilations"}

    try:
        model = backend.prepare(_Operands(cases))

        @backend.step
        def step(batch: Tensor) -> Any:
            before, outputs = host_counts(), model(batch)
            stops.update(name for name, _ in host_counts().items() - before.items())
            if not backend.capabilities.numbers:  # a tracer knows shapes, at least
                results.extend(
                    map_tensors(
                        lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), outputs
                    )
                )
            return outputs, batch + 1  # Cerebras refuses a graph that ignores its batch

        for batch in backend.batches([torch.zeros(1)], steps=1):
            backend.on_host(results.extend, step(batch)[0])
    except Exception as error:
        return "failing", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    for (_, reference), actual in zip(cases, results, strict=True):
        if difference := reference.difference(actual, numbers=backend.capabilities.numbers):
            return "wrong", difference
    if not backend.capabilities.numbers:
        return "lowers", ""
    return (
        ("slow", f"The call leaves the device: {', '.join(sorted(stops))}.")
        if stops
        else ("right", "")
    )
