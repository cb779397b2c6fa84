"""Gradients that are zero but for a few elements, and running a rule on those elements alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from samestep.distributed.buckets import join, split_like
from samestep.engine.rules.rule import Options, RuleFunction, State, Update, name_of_rule
from samestep.state.slots import MASK, STEP, working_dtype

# With more than one element in this many, it is quicker to fill a dense tensor than to visit each.
FEW = 64


@dataclass(frozen=True)
class SparseGrads:
    """A gradient for each parameter of a set: zeros, plus each rank's elements in rank order.

    Args:
        values: a row for each rank, with `counts[0]` elements of the first parameter, and so on.
        indices: where each lies in its parameter, row-major. A rank names no element twice.
        divisor: what the values are divided by.
        rest_stays: the rule changes nothing where the gradient is zero.
    """

    values: Tensor
    indices: Tensor
    counts: Sequence[int]
    divisor: int = 1
    rest_stays: bool = False

    def are_few(self, like: Sequence[Tensor]) -> bool:
        """Whether visiting them costs less than `dense` does."""
        return self.values.numel() * FEW <= sum(map(Tensor.numel, like))

    def dense(self, like: Sequence[Tensor]) -> list[Tensor]:
        return split_like(self._added(self._joined(like), sum(map(Tensor.numel, like))), like)

    def merged(self, like: Sequence[Tensor]) -> tuple[Tensor, list[FlatIndex], Tensor | None]:
        """All ranks' elements in one vector, their indices, and each one's first occurrence.

        Only a first occurrence holds the sum. The others stay, so that no size depends on data.
        """
        ranks, indices, firsts = len(self.values), self.indices.reshape(-1).long(), None
        if ranks == 1:
            values = self._divided().reshape(-1)
        else:
            joined = self._joined(like)
            ordered, order = joined.reshape(-1).sort()
            targets = torch.searchsorted(ordered, joined)
            values = self._added(targets, len(ordered))
            indices, firsts = indices.gather(0, order), targets.reshape(-1).gather(0, order)
        parts = indices.split_with_sizes([ranks * count for count in self.counts])
        return values, list(map(FlatIndex, like, parts)), firsts

    def _divided(self) -> Tensor:
        return self.values.to(working_dtype(self.values.dtype)) / self.divisor

    def _joined(self, like: Sequence[Tensor]) -> Tensor:
        starts = accumulate(map(Tensor.numel, like), initial=0)
        parts = self.indices.long().split(list(self.counts), dim=1)
        return torch.cat([part + start for part, start in zip(parts, starts, strict=False)], dim=1)

    def _added(self, targets: Tensor, size: int) -> Tensor:
        values = self._divided()
        total = values.new_zeros(size)
        # A rank at a time: its indices are distinct, so even a GPU adds in one order everywhere.
        for rank in range(len(values)):
            total.scatter_add_(0, targets[rank], values[rank])
        return total


class FlatIndex:
    """Row-major indices into eager tensors of one shape, whatever their layouts."""

    def __init__(self, like: Tensor, indices: Tensor) -> None:
        self._like, self.indices = like, indices

    def read(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor.view(-1).gather(0, self.indices)
        return tensor[self._coordinates]

    def write(self, tensor: Tensor, values: Tensor) -> None:
        if tensor.is_contiguous():
            tensor.view(-1).scatter_(0, self.indices, values)
        else:
            tensor[self._coordinates] = values

    @cached_property
    def _coordinates(self) -> tuple[Tensor, ...]:
        rest, inner = self.indices, []
        for size in reversed(self._like.shape[1:]):
            inner.append(rest % size)
            rest = rest // size
        return (rest, *reversed(inner))


class Excerpt(Mapping[str, Tensor]):
    """A copy of some elements of a set: `weight` has the weights', and the mapping the slots'.

    A slot is read when it is first asked for, since most rules leave some alone.
    """

    def __init__(
        self, params: Sequence[Tensor], states: Sequence[State], indices: list[FlatIndex]
    ) -> None:
        self._params, self._states, self._indices = params, states, indices
        self._sizes = [index.indices.numel() for index in indices]
        self._read: dict[str, Tensor] = {}
        self.weight = self._gathered(params)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._read:
            tensors = [state[name] for state in self._states]
            if name == STEP.name:
                self._read[name] = join(list(map(Tensor.expand, tensors, self._sizes)))
            else:
                self._read[name] = self._gathered(tensors)
        return self._read[name]

    def __contains__(self, name: object) -> bool:
        return name in self._states[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._states[0])

    def __len__(self) -> int:
        return len(self._states[0])

    def write_back(self, firsts: Tensor | None) -> None:
        """Copy the elements back. One that occurs twice is taken from its position in `firsts`."""
        writes = [(self._params, self.weight)]
        for name in self._read.keys() - {STEP.name, MASK.name}:
            writes.append(([state[name] for state in self._states], self._read[name]))
        for tensors, values in writes:
            parts = (values if firsts is None else values[firsts]).split_with_sizes(self._sizes)
            for index, tensor, part in zip(self._indices, tensors, parts, strict=True):
                index.write(tensor, part)

    def _gathered(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(map(FlatIndex.read, self._indices, tensors)))


@dataclass(frozen=True)
class WithZeroGradient:
    """A rule's function that never looks at its gradient, so that a kernel need not read one."""

    function: RuleFunction

    def __post_init__(self) -> None:
        vars(self).update(__qualname__=name_of_rule(self.function), __wrapped__=self.function)

    def __call__(self, weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        return self.function(weight, torch.zeros_like(weight), state, options)
