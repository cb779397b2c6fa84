"""Has a loader draw rank 0's random numbers on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from samestep.distributed.collectives import Group
from samestep.distributed.objects import broadcast_json
from samestep.utils.rng import GLOBAL, kind_of, set_state, state_of


class SharedDraws:
    """A state for each of some generators, which is the same on all ranks.

    A generator that is in that state already moves on with it, as it would on one rank.
    Any other lends its place to that state while the loader runs, and is then put back.

    Attributes:
        drew: whether the last `rank0_rng` block drew from a global generator.
    """

    def __init__(self, group: Group, generators: Sequence[Any]) -> None:
        self._group, self._generators = group, list(generators)
        self.drew = False
        self.follow_first_rank()

    def follow_first_rank(self) -> None:
        """Take the states that rank 0's generators have now. It is a collective."""
        kinds = [kind_of(generator) for generator in self._generators]
        self._states = [state_of(generator) for generator in self._generators]
        theirs = broadcast_json(self._group, list(zip(kinds, self._states, strict=True)), "shuffle")
        for index, (mine, (kind, state)) in enumerate(zip(kinds, theirs, strict=False)):
            if kind == mine:
                self._states[index] = state

    def leave_out_globals(self) -> None:
        """Let each rank draw its own numbers from the global generators, which come first."""
        del self._generators[: len(GLOBAL)], self._states[: len(GLOBAL)]

    @contextlib.contextmanager
    def rank0_rng(self) -> Iterator[None]:
        """The block draws the same numbers on all ranks, without communicating."""
        own = [state_of(generator) for generator in self._generators]
        for generator, mine, shared in zip(self._generators, own, self._states, strict=True):
            if mine != shared:
                set_state(generator, shared)
        try:
            yield
        finally:
            before, self._states = self._states, [state_of(g) for g in self._generators]
            self.drew = False
            for generator, mine, old, new in zip(
                self._generators, own, before, self._states, strict=True
            ):
                self.drew |= generator in GLOBAL and new != old
                if mine != old:
                    set_state(generator, mine)
