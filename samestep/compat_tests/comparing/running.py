"""One run of the job, in this process."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

from samestep.backends.base import Backend
from samestep.backends.registry import get_backend
from samestep.compat_tests.comparing.collectives import culprit_among
from samestep.compat_tests.comparing.factories import run_factory
from samestep.compat_tests.comparing.instruments import Finish, Instruments
from samestep.compat_tests.comparing.referee import Referee
from samestep.compat_tests.comparing.results import RunRecord, RunRequest
from samestep.compat_tests.comparing.scripts import run_script
from samestep.processes.pool import RankPool
from samestep.scripts.job import ScriptJob


def play(request: RunRequest, on_step: Callable[[], None], finish: Finish) -> RunRecord:
    """Run the job. `finish` ends the process early, with a record that has a culprit."""
    referee = Referee() if request.audited else None
    if request.ranks > 1:
        with RankPool(request.backend, request.ranks) as pool:
            records, logs = zip(*pool.run(_play_rank, request, last=True), strict=True)
        records[0].culprit = culprit_among(logs, request.backend)
        return records[0]
    instruments = functools.partial(Instruments, request, referee, on_step, finish)
    if isinstance(request.job, ScriptJob):
        return run_script(dataclasses.replace(request.job, backend=request.backend), instruments)
    # A wafer hands over its state only at steps named beforehand.
    options: dict[str, Any] = {"checkpoint_steps": 1} if request.backend == "cerebras" else {}
    return run_factory(request, instruments, get_backend(request.backend, **options)).record


def _play_rank(backend: Backend, request: RunRequest) -> tuple[RunRecord, Any]:
    instruments = functools.partial(Instruments, request, None, lambda: None, lambda _: sys.exit())
    ran = run_factory(dataclasses.replace(request, shares_draws=False), instruments, backend)
    return ran.record, ran.collectives.entries
