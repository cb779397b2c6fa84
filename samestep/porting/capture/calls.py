"""What the original is given in one call: gradients, options and a closure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from samestep.engine.rules.schedules import ParamGroup
from samestep.porting.capture.layouts import WEIGHT, Location
from samestep.porting.ir.graph import Graph, Key
from samestep.porting.tracing.numbers import is_followed
from samestep.porting.tracing.recording import LOSS, NO_CLOSURE, NeedsNoClosure
from samestep.porting.tracing.tensors import Traced, TracedStorage


class MethodCall(NamedTuple):
    """A method of the original, and the parameters that have a gradient as it is called."""

    method: str
    present: frozenset[int] = frozenset()
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()


class GroupOptions(NamedTuple):
    """Each group's options, and those of their numbers that only the device will know."""

    options: Sequence[ParamGroup]
    values: Mapping[Key, float]
    on_device: frozenset[Key]
    frozen: frozenset[int]  # the parameters that do not require gradients


class Closure:
    """Stands for the user's closure, which the engine calls once, before the step."""

    def __init__(self, graph: Graph, memories: Mapping[Location, TracedStorage]) -> None:
        self._graph, self._called = graph, False
        self._weights = [memory for (_, path), memory in memories.items() if path == WEIGHT]

    def __call__(self) -> Tensor:
        if self._called or any(memory.written for memory in self._weights):
            reason = "calls its closure again, or after changing weights."
            raise NeedsNoClosure("python-state", reason, NO_CLOSURE)
        self._called = True
        return Traced(self._graph.leaf(LOSS))


def copied(option: Any) -> Any:
    """A copy of an option's lists and tuples."""
    return type(option)(map(copied, option)) if type(option) in (list, tuple) else option


def flattened(option: Any) -> list[Any]:
    """The items in an option's nested lists and tuples."""
    nested = type(option) in (list, tuple)
    return [leaf for item in option for leaf in flattened(item)] if nested else [option]


def same_option(now: Any, before: Any) -> bool:
    """Whether a call has left an option as it was."""
    if type(now) in (list, tuple) and type(before) in (list, tuple):
        return len(now) == len(before) and all(map(same_option, now, before))
    if is_followed(now) and is_followed(before):
        return now.node is before.node
    is_simple = type(now) is type(before) and type(now) in (int, str)
    return now is before or (is_simple and now == before)
