"""Notices when a group, a parameter, its state or a slot is another object than it was."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from operator import is_

from torch import Tensor

from samestep.engine.fusion.survey import identities
from samestep.engine.schedules import ParamGroup
from samestep.state.store import States

_END = object()  # so that no list of objects is the start of a longer one


class Roster:
    """Those objects as they are now. It keeps them alive, so none can lend another its address.

    Args:
        declared: the names of each parameter's slots. Whatever else its state holds is ignored.
        natively: kernels are available, and with them a quicker look.
    """

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        states: States,
        declared: Mapping[Tensor, Collection[str]],
        natively: bool,
    ) -> None:
        self._holders = [states[param] for param, names in declared.items() for _ in names]
        self._names = list(chain.from_iterable(declared.values()))
        self._known = list(self._objects(groups, states))
        self._dicts = [states, *(states[param] for param in declared)] if natively else None
        self._seen: int | None = None

    def is_current(self, groups: Sequence[ParamGroup], states: States) -> bool:
        """Whether all are still in their places, and none has joined."""
        now = None
        if self._dicts and self._dicts[0] is states and isinstance(states, dict):
            now = identities(_members(groups), self._dicts)
            if now == self._seen:
                return True
        current = all(map(is_, self._objects(groups, states), self._known))
        self._seen = now if current else None
        return current

    def _objects(self, groups: Sequence[ParamGroup], states: States) -> Iterator[object]:
        slots = map(dict.get, self._holders, self._names)
        return chain(states, states.values(), slots, _members(groups), [_END])


def _members(groups: Sequence[ParamGroup]) -> list[object]:
    members: list[object] = []
    for group in groups:
        members.append(group)
        members += group["params"]
    return members
