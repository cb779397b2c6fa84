"""Puts together all that watches or changes one run."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.compat_tests.comparing.activations import Activations
from samestep.compat_tests.comparing.audit import Auditor
from samestep.compat_tests.comparing.collectives import CollectiveLog, culprit_among
from samestep.compat_tests.comparing.draws import SharedDraws
from samestep.compat_tests.comparing.observer import Observer
from samestep.compat_tests.comparing.places import Locator
from samestep.compat_tests.comparing.referee import Referee
from samestep.compat_tests.comparing.results import RunRecord, RunRequest
from samestep.compat_tests.comparing.rounding import OtherRounding
from samestep.quirks.mends.detours import diverted
from samestep.quirks.mends.recomputation import DETOURS

Finish = Callable[[RunRecord], NoReturn]
#: Takes the backend and the job's own file.
InstrumentsFor = Callable[[Backend, str], "Instruments"]


class Instruments:
    """All that watches or changes one run, as its request says."""

    def __init__(
        self,
        request: RunRequest,
        referee: Referee | None,
        on_step: Callable[[], None],
        finish: Finish,
        backend: Backend,
        job_file: str | None,
    ) -> None:
        self.request, self._on_step = request, on_step
        self.record = record = RunRecord(backend.evidence, backend.capabilities.numbers)
        self.observer = observer = Observer(backend, record, Locator(backend, job_file), request)
        self.collectives = CollectiveLog(observer)
        shares = request.shares_draws and record.has_numbers and backend.world_size == 1
        self._draws = SharedDraws(observer) if shares else None
        self._rounding = None if request.rounding is None else OtherRounding(request.rounding)
        self.auditor = referee and Auditor(
            observer, referee, request.audited, lambda: finish(record)
        )
        depth = request.depth
        self._activations = None if depth is None else Activations(observer, request.steps, depth)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The last of these is the first to see a call."""
        audit = self.auditor and self.auditor.active()
        contexts: list[Any] = [self._rounding, audit, self._activations, self._draws]
        with diverted(DETOURS), contextlib.ExitStack() as block:
            for context in filter(None, contexts):
                block.enter_context(context)
            yield

    def set_updating(self, is_updating: bool) -> None:
        self.observer.phase = "update" if is_updating else "forward"
        if self._rounding is not None:  # a fused kernel would then disagree with its own rule
            self._rounding.is_paused = is_updating

    def end_step(self, held: dict[str, Tensor], optimizers: list[Any]) -> None:
        self.collectives.settle()
        self.observer.end_step(held, optimizers)
        self._on_step()

    def conclude(self, as_step: Callable[[Any], Any]) -> None:
        """Judge the collectives of a lone rank, and the random numbers that were not used."""
        request, backend = self.request, self.observer.backend
        self.record.mends = sorted(backend.mends_used)
        if request.audited or request.rounding is not None or backend.world_size > 1:
            return
        self.record.culprit = culprit_among([self.collectives.entries], backend.name)
        if self.record.culprit is None and self._draws and backend.capabilities.retrace:
            self.record.culprit = self._draws.culprit(as_step)


def seed_all() -> None:
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
