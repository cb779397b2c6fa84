"""Works out whose state an optimizer holds, where its file has only positions.

It assumes that each group lists its parameters in the model's order, as `parameters()` and
filters of it do. Buffers and frozen weights may lie between them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from samestep.checkpoint.convert.torch_files import Unordered

Shape = tuple[int, ...] | None  # None for a parameter without state, which could be any
Trail = tuple[Any, int, str] | None  # the trail so far, then a group and the name that it took

_BUFFERS = ("running_mean", "running_var")
_MAX_WORK = 500_000


class Ambiguous(Exception):
    """The names cannot be told. The message says why."""


def infer_names(packed: Mapping[str, Any], weights: Mapping[str, Any]) -> list[str]:
    """The one way to give each parameter a name in `weights`, in the order of the groups."""
    if isinstance(weights, Unordered):
        raise Ambiguous("the model's files do not keep its weights in order")
    groups = [
        [_shape(packed["state"].get(key, {})) for key in group["params"]]
        for group in packed["param_groups"]
    ]
    candidates: dict[int, tuple[str, Shape]] = {}  # a tied weight goes by its first name
    for name, value in weights.items():
        if isinstance(value, Tensor) and value.is_floating_point() and not name.endswith(_BUFFERS):
            candidates.setdefault(id(value), (name, tuple(value.shape)))
    ways = _ways(groups, list(candidates.values()))
    if not ways:
        raise Ambiguous("the shapes of its state do not follow the order of the model's weights")
    first, *others = (_names(trail, len(groups)) for trail in ways)
    if others:
        place = next(i for i, name in enumerate(first) if name != others[0][i])
        raise Ambiguous(f"parameter {place} could be {first[place]} or {others[0][place]}")
    return first


def _shape(state: Mapping[str, Any]) -> Shape:
    shapes = {tuple(value.shape) for value in state.values() if isinstance(value, Tensor)} - {()}
    return shapes.pop() if len(shapes) == 1 else None


def _ways(groups: list[list[Shape]], candidates: list[tuple[str, Shape]]) -> list[Trail]:
    """Up to two ways of dealing the candidates out to the groups, each in order."""
    goal, work = tuple(map(len, groups)), 0
    # By how many names each group has taken.
    frontier: dict[tuple[int, ...], list[Trail]] = {(0,) * len(groups): [None]}
    for place, (name, shape) in enumerate(candidates):
        reached: dict[tuple[int, ...], list[Trail]] = {}
        for taken, trails in frontier.items():
            moves = [(taken, trails)] if sum(goal) - sum(taken) < len(candidates) - place else []
            for index, (group, count) in enumerate(zip(groups, taken, strict=True)):
                if count < len(group) and group[count] in (shape, None):
                    after = (*taken[:index], count + 1, *taken[index + 1 :])
                    moves.append((after, [(trail, index, name) for trail in trails]))
            for after, longer in moves:
                reached[after] = (reached.get(after, []) + longer)[:2]
            if (work := work + len(groups)) > _MAX_WORK:
                raise Ambiguous("too many of its groups hold parameters of the same shapes")
        frontier = reached
    return frontier.get(goal, [])


def _names(trail: Trail, count: int) -> list[str]:
    groups: list[list[str]] = [[] for _ in range(count)]
    while trail is not None:
        trail, index, name = trail
        groups[index].append(name)
    return [name for group in groups for name in reversed(group)]
