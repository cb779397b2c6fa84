"""Tries `samestep.port` on an optimizer, and reports what came of it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from samestep._errors import UsageError
from samestep.backends.registry import create_backend
from samestep.compat_tests.checking.report import report_as_json
from samestep.compat_tests.workloads import targets
from samestep.porting.captured import summary
from samestep.porting.optimizer import port
from samestep.quirks.findings import CEREBRAS, XLA, Finding, PortabilityError, distinct

_SHAPES = {"kernel": (4, 2, 3, 3), "matrix": (6, 16), "bias": (6,)}


@dataclass
class PortReport:
    """What `samestep port` shows.

    Attributes:
        slots: each slot's shape and dtype, by the parameter that it is for, or "shared".
        gap: the largest error that verification found, as a share of one step.
        backends: those that its captured step suits, of "eager", "xla" and "cerebras".
        findings: why it was refused, or does not suit a backend.
    """

    target: str
    slots: dict[str, dict[str, str]] = field(default_factory=dict)
    rewrites: list[str] = field(default_factory=list)
    branches: list[str] = field(default_factory=list)
    gap: float | None = None
    backends: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return report_as_json(self) | {"ported": bool(self.backends)}


def try_port(target: Any, arguments: Mapping[str, Any]) -> PortReport:
    """Port a class, or what a name such as "module:Class" stands for, around a few parameters."""
    cls = targets.load_optimizer(target) if isinstance(target, str) else target
    report = PortReport(cls.__name__)
    if port(cls) is cls:
        raise UsageError(f"{report.target} is one of ours already. Try `samestep check` on it.")
    for name, vendors in [("eager", None), (XLA, [XLA]), (CEREBRAS, [CEREBRAS])]:
        common: dict[str, Any] = {"fused": True}  # forbids falling back on the original's step
        common |= {"backend": create_backend("strict", vendors=vendors)} if vendors else {}
        try:
            optimizer = built_port(cls, {**arguments, **common})
        except PortabilityError as error:
            report.findings = distinct(report.findings + error.findings)
            if vendors is None:
                break
            continue
        report.backends.append(name)
        found = summary(optimizer)
        report.gap = max(report.gap or 0.0, found.gap)
        if vendors is None:
            report.rewrites, report.findings = found.rewrites, found.troubles
            report.branches = [f"{file}:{line}" for file, line in found.branches]
            report.slots = _slots(optimizer)
    return report


def built_port(cls: Any, arguments: Mapping[str, Any]) -> Any:
    """The port of a class, around a kernel, a matrix and a bias. Warnings are silenced."""
    params = [(name, nn.Parameter(torch.ones(shape))) for name, shape in _SHAPES.items()]
    errors: list[Exception] = []
    for given in (params, params[1:2]):  # some optimizers take only matrices
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return port(cls)(given, **arguments)
        except Exception as error:
            errors.append(error)
    if refusal := next((error for error in errors if isinstance(error, PortabilityError)), None):
        raise refusal
    raise UsageError(
        f"{cls.__name__} cannot be built: {targets.explain(errors[0])} Give any argument that "
        "it needs as --arg NAME=VALUE."
    ) from errors[0]


def _slots(optimizer: Any) -> dict[str, dict[str, str]]:
    names = {shape: name for name, shape in _SHAPES.items()}
    held = {names[tuple(param.shape)]: state for param, state in optimizer.state.items()}
    held["shared"] = optimizer.state_store.shared
    return {
        owner: {k: f"{t.dtype}{list(t.shape)}".removeprefix("torch.") for k, t in slots.items()}
        for owner, slots in held.items()
    }
