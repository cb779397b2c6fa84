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

#: From best to worst. An operator has the worst of its samples'.
VERDICTS = ("untried", "right", "lowers", "dynamic", "slow", "failing", "wrong")

_Case = tuple[Sample, Reference]


@dataclass
class OperatorResult:
    """A verdict, with the smallest sample that earned it and the reason."""

    operator: str
    verdict: str
    sample: str = ""
    reason: str = ""


class _Operands(nn.Module):
    """Holds some samples' tensors, so that the backend moves them as it does a model's."""

    def __init__(self, cases: list[_Case]) -> None:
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
        cases = _cases(name, seed)
    except Exception as error:
        return OperatorResult(name, "untried", reason=f"torch cannot make its samples: {error!r}")
    if not cases:
        return OperatorResult(
            name,
            "untried",
            reason="None of its samples is dense, runs on a CPU and gives a tensor.",
        )
    if not backend.capabilities.numbers and _attempt(backend, cases)[0] == "lowers":
        return OperatorResult(name, "lowers")  # one trace for all
    worst = OperatorResult(name, "right" if backend.capabilities.numbers else "lowers")
    for sample, reference in cases:
        on_sample(str(sample))
        verdict, reason = _attempt(backend, [(sample, reference)])
        if reference.has_dynamic_shape and verdict in ("slow", "failing"):
            verdict = "dynamic"
        if VERDICTS.index(verdict) > VERDICTS.index(worst.verdict):
            worst = OperatorResult(name, verdict, str(sample), reason)
        if verdict == "failing" and not backend.capabilities.numbers:  # it can find nothing worse
            break
    return worst


def _cases(name: str, seed: int) -> list[_Case]:
    cases = []
    for sample in samples_of(name, seed):
        try:
            reference = Reference(sample, uninitialized="empty" in name or "resize" in name)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            continue  # torch itself refuses this form, as it does a broadcast in place
        if reference.expected and all(
            tensor.layout is torch.strided and tensor.numel() for tensor in reference.expected
        ):
            cases.append((sample, reference))
    return cases


def _attempt(backend: Backend, cases: list[_Case]) -> tuple[str, str]:
    if backend.capabilities.numbers:
        return _run(backend, cases)
    try:  # a failure spoils a tracer's process
        return forked(functools.partial(_run, backend, cases))
    except Lost as crash:
        return "failing", str(crash)


def _run(backend: Backend, cases: list[_Case]) -> tuple[str, str]:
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
            return outputs, batch + 1  # Cerebras refuses a graph that ignores its batch

        for batch in backend.batches([torch.zeros(1)], steps=1):
            backend.on_host(results.extend, step(batch)[0])
    except Exception as error:
        return "failing", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if not backend.capabilities.numbers:
        return "lowers", ""
    if difference := cases[0][1].difference(results[0]):
        return "wrong", difference
    return (
        ("slow", f"The call leaves the device: {', '.join(sorted(stops))}.")
        if stops
        else ("right", "")
    )
