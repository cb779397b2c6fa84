"""Judges each collective by what the ranks gave it. Summaries are linear, so they suffice."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from samestep.compat_tests.comparing.observer import Observer
from samestep.compat_tests.comparing.results import Culprit, Phase, Place
from samestep.compat_tests.comparing.summaries import summarize
from samestep.distributed.collectives import Pending
from samestep.distributed.transport import Transfer
from samestep.utils.devices import is_recorded
from samestep.utils.modes import unseen
from samestep.utils.torch_internals import in_backward

#: The kind of each method of a backend, and of its transport.
_OF_BACKEND = {
    f"{kind}{twin}": kind
    for kind in ("all_reduce", "all_gather", "broadcast", "reduce_scatter")
    for twin in ("", "_async")
} | {"sum_in_place": "all_reduce"}
_OF_TRANSPORT = {"sum": "all_reduce", "gather": "all_gather", "broadcast": "broadcast"}
_OF_TRANSPORT |= {"sum_scatter": "reduce_scatter"}


@dataclass
class CollectiveEntry:
    """One rank's part in a collective. Its tensors are in equal parts, and end as summaries."""

    kind: str
    op: str
    source: int
    step: int
    phase: Phase
    place: Place
    given: list[Any]
    received: list[Any] | None = None


class CollectiveLog:
    """Wraps a backend's collectives for the rest of the process."""

    def __init__(self, observer: Observer) -> None:
        self._observer, backend = observer, observer.backend
        self.entries: list[CollectiveEntry] = []
        self._unsettled: list[list[Any]] = []
        transport = backend._transport  # noqa: SLF001
        for owner, kinds in ((backend, _OF_BACKEND), (transport, _OF_TRANSPORT)):
            for name, kind in kinds.items() if owner and observer.record.has_numbers else ():
                setattr(owner, name, functools.partial(self._call, kind, getattr(owner, name)))

    def _call(self, kind: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        observer, given = self._observer, inspect.signature(method).bind(*args, **kwargs).arguments
        tensor, op = next(iter(given.values())), given.get("op", "sum")
        if op not in ("sum", "mean") or not isinstance(tensor, Tensor) or not tensor.numel():
            return method(*args, **kwargs)
        parts = self._kept(tensor, kind == "reduce_scatter")
        phase: Phase = "backward" if in_backward() else observer.phase
        about = observer.step, phase, observer.locator.here()
        self.entries.append(
            entry := CollectiveEntry(kind, op, given.get("source", 0), *about, parts)
        )

        def receive(result: Tensor) -> Tensor:
            entry.received = entry.received or self._kept(result, kind == "all_gather")
            return result

        result = method(*args, **kwargs)
        if isinstance(result, Transfer):

            def wait(seconds: float) -> bool:
                if is_over := result.wait(seconds):
                    receive(result.output)
                return is_over

            return Transfer(result.output, wait)
        return (
            Pending(lambda: receive(result.wait()))
            if isinstance(result, Pending)
            else receive(result)
        )

    def _kept(self, tensor: Tensor, by_rank: bool) -> list[Any]:
        with unseen():
            count = self._observer.backend.world_size if by_rank else 1
            parts = [part.clone() for part in tensor.detach().reshape(-1).chunk(count)]
        self._unsettled.append(parts)
        if not is_recorded(tensor):
            self.settle()
        return parts

    def settle(self) -> None:
        """Summarize what has been kept, whose graph has run."""
        while self._unsettled:
            parts = self._unsettled.pop()
            with unseen():
                parts[:] = [summarize(self._observer.read(part), "data") for part in parts]


def culprit_among(logs: Sequence[list[CollectiveEntry]], backend: str) -> Culprit | None:
    """The first collective that gave a rank something else than follows from all ranks' tensors."""
    for entries in zip(*logs, strict=False):
        for rank, entry in enumerate(entries):
            if entry.received is None or isinstance(entry.received[0], Tensor):
                continue
            given = [
                other.given[rank if entry.kind == "reduce_scatter" else 0] for other in entries
            ]
            if entry.kind == "all_gather":
                expected = [summary.sketch for summary in given]
            elif entry.kind == "broadcast":
                expected = [given[entry.source].sketch]
            else:
                expected = [
                    sum(s.sketch for s in given) / (len(given) if entry.op == "mean" else 1)
                ]
            if any(summary.infinities for summary in given):
                continue
            scale = sum(summary.norm for summary in given) or 1
            ours, theirs = (
                np.concatenate([s.sketch for s in entry.received]),
                np.concatenate(expected),
            )
            is_whole = ours.shape == theirs.shape and not any(s.infinities for s in entry.received)
            error = float(np.linalg.norm(ours - theirs)) / scale if is_whole else math.inf
            if error > (allowed := 4 * given[0].eps + 1e-12):
                about = backend, entry.kind, entry.phase, entry.step
                return Culprit("collective", *about, error, allowed, *entry.place)
    return None
