"""What a replayed loop needs of its backend, and what its parts need of each other."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from samestep.backends.replay.calls import TorchCall
from samestep.backends.replay.tape import CallTape, TapedCall
from samestep.loop.bodies import LoopBody
from samestep.quirks import wafer_loops
from samestep.quirks.findings import Finding
from samestep.utils.callers import calling_site


class BodyInterface(LoopBody, ABC):
    """The base of `ReplayedBody`.

    Attributes:
        emulates: it is for a wafer, so accumulation and schedulers move onto the device.
        computes: steps give values. Otherwise only the first iteration runs.
        is_open: the step has begun, and not yet ended.
        is_astray: the iteration has been refused, and is compared no further.
    """

    computes = True

    def __init__(
        self, mending: Callable[[], contextlib.AbstractContextManager[object]], emulates: bool
    ) -> None:
        super().__init__(mending)
        self.tape, self.emulates = CallTape(self.is_on_host), emulates
        self.is_open = self.is_astray = False
        self._pauses = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The block's calls are the library's own."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def go_astray(self, finding: Finding) -> None:
        """Refuse the iteration. What merely follows from that is not reported again."""
        if not self.is_astray or finding.kind == "host-read":
            self.is_astray = True
            self.refuse(finding)

    @abstractmethod
    def follow_rates(self, optimizer: Any) -> None:
        """`optimizer` is about to update."""

    # What each backend supplies

    @abstractmethod
    def is_on_host(self, tensor: Tensor) -> bool: ...

    @abstractmethod
    def destination(self, call: TorchCall) -> str | None:
        """Where the call says that its result belongs: "host", "device", or None."""

    @abstractmethod
    def refuse(self, finding: Finding) -> None:
        """Raise `finding`, or keep it and return."""

    @abstractmethod
    def carry(self, value: Tensor) -> Tensor:
        """A copy of a host tensor that passes from step to step. It may be made in a step."""

    @abstractmethod
    def _open_step(self, batch: Any) -> None: ...

    @abstractmethod
    def _close_step(self, *, run: bool) -> None:
        """Have the step run and send its tensors, or drop it."""

    @abstractmethod
    def _repeat(self, call: TorchCall, taped: TapedCall) -> Any:
        """The result of a later iteration's call."""

    @abstractmethod
    def _run_on_host(self, call: TorchCall) -> Any: ...

    @abstractmethod
    def run_update(self, optimizer: Any, update: Callable[[], None]) -> None:
        """Have `update` be part of this step."""

    def _answer(self, call: TorchCall) -> Any:
        return call.run()

    def _read_in_model(self, call: TorchCall) -> Any:
        self.refuse(wafer_loops.read_in_model(calling_site()))
        return call.run()

    def _read_batch(self, call: TorchCall) -> Any:
        """Serve a read of the first batch, which the host has."""
        return call.run()

    def _trace(self, call: TorchCall) -> Any:
        """The result of the first iteration's call."""
        return call.run()

    def _call_on_host(self, call: partial[object]) -> None:
        call()
