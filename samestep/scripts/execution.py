"""One process's part of a job: start the backend, patch, run the script and say how it ended."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import random
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import torch

from samestep._errors import SetupError
from samestep.backends.inspector import Inspector
from samestep.backends.registry import get_backend
from samestep.quirks.findings import ValueNeeded
from samestep.scripts import loops
from samestep.scripts.audit import GradientAudit, Rehearser
from samestep.scripts.interpreter import exit_status, run_as_main
from samestep.scripts.job import Rehearsal, ScriptJob, ScriptResult
from samestep.scripts.patching import install
from samestep.scripts.shares import BatchShares
from samestep.scripts.state import Refused, ScriptRun, script_site
from samestep.scripts.table import PATCHES
from samestep.scripts.verdict import ScriptLines, explain

Watch = Callable[[ScriptRun], contextlib.AbstractContextManager[object]]


def execute(
    job: ScriptJob,
    rehearsal: Rehearsal | None = None,
    finish: Callable[[], NoReturn] | None = None,
    watch: Watch = lambda run: contextlib.nullcontext(),
) -> ScriptResult:
    """Run the script in this process, which stays patched.

    Args:
        rehearsal: on several ranks, what one rank did.
        finish: makes this that one rank. It is called once `rehearsal` has been filled.
        watch: gives a context for the script, whose modes lie above the backend's.
    """
    backend = get_backend(job.backend)
    if backend.world_size != (1 if finish else job.ranks):
        raise SetupError(f"{job.ranks} ranks were asked for, but {backend.world_size} started.")
    run = ScriptRun(job, on_cuda=backend.device.type == "cuda")
    run.backend, run.rehearsal = backend, rehearsal
    if rehearsal is not None:
        _become_a_rank(run, rehearsal, finish)
    install(run, PATCHES)

    lines, result = ScriptLines(), ScriptResult(0, backend.device_name, backend.evidence)
    with (backend.inspector or Inspector()).findings() as gathered:
        for part in (lambda: _run_script(run, watch), lambda: loops.close_all(run)):
            try:
                part()
            except BaseException as error:
                if run.is_forked:  # a child that the script forked has ended
                    raise
                _record(error, run, result)
    run.has_group = True  # which the backend is to leave at exit
    result.findings = lines.relocated([*gathered, *run.findings])
    result.updates = run.updates
    if not (result.error or result.findings):  # or a loop may have been lowered in part
        result.lowered = [site._asdict() | {"carried": n} for site, n in run.lowered.items()]
    return dataclasses.replace(result, status=result.status or int(bool(result.findings)))


def _run_script(run: ScriptRun, watch: Watch) -> None:
    backend = run.backend
    # A wafer applies its mends in each step. XLA's steps need not be in any loop.
    mending = backend.mending() if backend.capabilities.retrace else contextlib.nullcontext()
    with mending, watch(run):
        run_as_main(run.job)


def _record(error: BaseException, run: ScriptRun, result: ScriptResult) -> None:
    if isinstance(error, ValueNeeded):
        result.stopped_at = "{}:{}".format(*script_site(error))
    elif not (isinstance(error, Refused) or explain(run, error)):
        result.status = result.status or exit_status(error)
        if not isinstance(error, SystemExit):
            result.error = result.error or f"{type(error).__name__}: {error}"


def _become_a_rank(
    run: ScriptRun, rehearsal: Rehearsal, finish: Callable[[], NoReturn] | None
) -> None:
    backend = run.backend
    names = {"RANK": backend.rank, "LOCAL_RANK": backend.rank, "WORLD_SIZE": backend.world_size}
    for name, number in names.items():  # as under torchrun, whoever started the ranks
        os.environ.setdefault(name, str(number))
    if rehearsal.own_group:
        return
    audit = Rehearser(run, rehearsal, finish) if finish else GradientAudit(run, rehearsal)
    run.shares = BatchShares(run, audit)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rehearsal.seed)
    if backend.rank:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
