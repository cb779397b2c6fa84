"""Says when costly work runs, in the way that a backend can follow."""

from __future__ import annotations

from torch import Tensor

from samestep.backends.base import Capabilities
from samestep.state.store import StateStore


class Every:
    """Steps 0, n, 2n and so on.

    Where a step's Python runs every time, the host decides. A step that is traced once has to
    do the work always, and keep its results only where `due` holds.
    """

    def __init__(self, n: int, store: StateStore, capabilities: Capabilities) -> None:
        self._n, self._store, self._on_host = n, store, capabilities.retrace

    @property
    def possible(self) -> bool:
        """Whether this step has to do the work."""
        return not self._on_host or self._store.updates % self._n == 0

    @property
    def due(self) -> Tensor | None:
        """Whether to keep the results, or None if that is certain."""
        return None if self._on_host or self._n == 1 else self._store.counter % self._n == 0
