"""Carries a group's hyperparameters from the host to the device."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.engine.rules.rule import OptionLayout, Options

_NUMBERS, _SEQUENCES = (float, int, Tensor, Real), (list, tuple)


@dataclass(frozen=True)
class HostOptions:
    """Hyperparameters, split into what shapes a graph and what only flows through it."""

    layout: OptionLayout
    values: tuple[float | Tensor, ...]

    @classmethod
    def split(cls, options: Mapping[str, Any], static_names: Collection[str]) -> HostOptions:
        static: list[tuple[str, Hashable]] = []
        numbers: list[tuple[str, int | None]] = []
        values: list[float | Tensor] = []
        zeros = set()
        for name, value in options.items():
            is_sequence = isinstance(value, _SEQUENCES)
            is_numeric = all(map(_is_number, value)) if is_sequence else _is_number(value)
            if name in static_names or not is_numeric:
                static.append((name, tuple(value) if is_sequence else value))
                continue
            numbers.append((name, len(value) if is_sequence else None))
            values += value if is_sequence else [value]
            # Schedules take the learning rate through zero, which must not cost a graph.
            if name != "lr" and not isinstance(value, Tensor) and value == 0:
                zeros.add(name)
        return cls(OptionLayout(tuple(static), tuple(numbers), frozenset(zeros)), tuple(values))

    @property
    def plain_values(self) -> list[float]:
        """`values`, with 0 in place of those that are tensors already."""
        return [0.0 if isinstance(value, Tensor) else float(value) for value in self.values]


@dataclass(frozen=True)
class DeviceOptions:
    """Hyperparameters whose numbers are 0-dim tensors on a device."""

    layout: OptionLayout
    scalars: tuple[Tensor, ...]

    @cached_property
    def named(self) -> Options:
        """As a rule sees them."""
        return Options(self.layout, self.scalars)

    def extended(self, numbers: Mapping[str, Tensor]) -> DeviceOptions:
        if not numbers:
            return self
        if invalid := [name for name, n in numbers.items() if not isinstance(n, Tensor) or n.ndim]:
            raise TypeError(f"{invalid[0]} must be a 0-dim tensor, to reach a rule as an option.")
        names = (*self.layout.numbers, *((name, None) for name in numbers))
        layout = replace(self.layout, numbers=names, zeros=self.layout.zeros - set(numbers))
        return DeviceOptions(layout, (*self.scalars, *numbers.values()))


class OptionUploader:
    """Makes one group's `DeviceOptions` for one device and dtype."""

    def __init__(self, backend: Backend, dtype: torch.dtype) -> None:
        self._backend, self._dtype = backend, dtype
        self._cached: tuple[list[float], list[Tensor]] | None = None

    def upload(self, host: HostOptions) -> DeviceOptions:
        plain = host.plain_values
        if self._cached is not None and self._cached[0] == plain:
            scalars = self._cached[1]
        else:
            scalars = self._backend.scalars(plain, self._dtype)
            # In a recorded graph, a cached tensor and a new one would be two different graphs.
            self._cached = (plain, scalars) if self._backend.capabilities.eager else None
        return DeviceOptions(
            host.layout,
            tuple(
                value.detach().to(self._backend.device, self._dtype).reshape(())
                if isinstance(value, Tensor)
                else scalar
                for value, scalar in zip(host.values, scalars, strict=True)
            ),
        )


def _is_number(value: object) -> bool:
    return type(value) is not bool and isinstance(value, _NUMBERS)
