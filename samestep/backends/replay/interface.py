"""What the parts of a replayed loop need of its body."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from samestep.backends.replay.tape import CallTape
from samestep.quirks.findings import Finding


class BodyInterface(Protocol):
    """`ReplayedBody` implements and documents it."""

    tape: CallTape
    emulates: bool
    is_marked: bool
    is_open: bool

    def carry(self, value: Tensor) -> Tensor: ...

    def paused(self) -> AbstractContextManager[None]: ...

    def run_update(self, optimizer: Any, update: Callable[[], None]) -> None: ...

    def follow_rates(self, optimizer: Any) -> None: ...

    def go_astray(self, finding: Finding) -> None: ...
