"""Sorts an optimizer's parameters into cohorts, and notices when that is out of date."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from samestep.backends.base import Backend, local_backend
from samestep.distributed.buckets import into_buckets
from samestep.engine.fusion.param_set import FusedParamSet
from samestep.engine.hyperparameters import HostOptions, OptionUploader
from samestep.engine.rules import Options, ParamSet, Rule, State
from samestep.state.slots import working_dtype

if TYPE_CHECKING:
    from samestep.engine.optimizer import Optimizer

# With fewer entries than this, an eager step takes milliseconds and compiling takes seconds.
_WORTH_COMPILING = 1 << 22
_gradient = attrgetter("grad")


class Members(NamedTuple):
    """Some parameters, with their gradients and their state."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[State]


@dataclass
class Job:
    """One cohort's part in one step."""

    cohort: ParamSet
    rule: Rule
    options: Options
    grads: list[Tensor | None]

    @property
    def device(self) -> torch.device:
        return self.cohort.params[0].device

    def active(self) -> Members:
        """The parameters that take this step."""
        present = [grad is not None for grad in self.grads]
        return Members(
            list(compress(self.cohort.params, present)),
            [grad for grad in self.grads if grad is not None],
            list(compress(self.cohort.states, present)),
        )

    def spread(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """One tensor for each active parameter, laid out as `grads` is."""
        remaining = iter(tensors)
        return [None if grad is None else next(remaining) for grad in self.grads]


class Plan:
    """The cohorts of an optimizer as it was when the plan was made."""

    def __init__(self, optimizer: Optimizer, host_options: list[HostOptions]) -> None:
        self._layouts = [options.layout for options in host_options]
        self._fused = optimizer._fused
        if self._fused is None and sum(map(Tensor.numel, optimizer._slots)) < _WORTH_COMPILING:
            self._fused = False
        self._uploaders: dict[Hashable, tuple[int, OptionUploader]] = {}
        self._entries: list[tuple[ParamSet, Rule, Hashable]] = []
        for index, group in enumerate(optimizer.param_groups):
            params = [
                param for param in group["params"] if param in optimizer._slots and param.numel()
            ]
            limit = optimizer._cohort_entries()

            def kind(param: Tensor, group: dict[str, Any] = group) -> Hashable:
                slots = tuple(optimizer._slots[param].values())
                return optimizer.rule_for(param, group), param.dtype, param.device, slots

            for members in into_buckets(params, Tensor.numel, kind, limit):
                self._add(optimizer, index, members)
        self._eager = optimizer._backend.capabilities.eager
        self._objects, self._placements = _objects(optimizer), self._placements_of(optimizer)

    def is_current(self, optimizer: Optimizer, host_options: list[HostOptions]) -> bool:
        """Whether the options, the parameters and the state are still those that were planned."""
        objects = _objects(optimizer)
        return (
            [options.layout for options in host_options] == self._layouts
            and len(objects) == len(self._objects)
            and all(map(is_, objects, self._objects))
            and self._placements_of(optimizer) == self._placements
        )

    def jobs(self, host_options: list[HostOptions]) -> list[Job]:
        """This step's work, with the gradients as they are now."""
        options = {
            key: uploader.upload(host_options[index])
            for key, (index, uploader) in self._uploaders.items()
        }
        return [
            Job(cohort, rule, options[key], list(map(_gradient, cohort.params)))
            for cohort, rule, key in self._entries
        ]

    def _add(self, optimizer: Optimizer, index: int, params: list[Tensor]) -> None:
        first = params[0]
        backend: Backend = optimizer._backend
        if not optimizer._communicates:  # then parameters may be on several devices
            backend = local_backend(first.device)
        key = (index, first.device, working_dtype(first.dtype))
        self._uploaders.setdefault(key, (index, OptionUploader(backend, key[2])))
        states = [optimizer.state[param] for param in params]
        sparse = frozenset(name for name, slot in optimizer._slots[first].items() if slot.sparse)
        cohort = (
            FusedParamSet(params, states, sparse, self._fused)
            if backend.capabilities.eager
            and all(type(p) in (Tensor, torch.nn.Parameter) for p in params)
            else ParamSet(params, states, sparse)
        )
        self._entries.append(
            (cohort, optimizer.rule_for(first, optimizer.param_groups[index]), key)
        )

    def _placements_of(self, optimizer: Optimizer) -> list[Any]:
        params = chain.from_iterable(group["params"] for group in optimizer.param_groups)
        # An address changes with any move, cast or change of layout, and is quick to get.
        placement = Tensor.data_ptr if self._eager else attrgetter("dtype", "device")
        return list(map(placement, params))


def _objects(optimizer: Optimizer) -> list[object]:
    states = optimizer.state.values()
    params = (group["params"] for group in optimizer.param_groups)
    return [*chain.from_iterable(params), *states, *chain.from_iterable(map(dict.values, states))]
