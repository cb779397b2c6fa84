"""Gives the processes that multiprocessing spawns the script's idea of "cuda"."""

from __future__ import annotations

import dataclasses
import pkgutil
from typing import Any

from samestep.backends.base import Backend
from samestep.scripts.job import ScriptJob
from samestep.scripts.patching import install
from samestep.scripts.placement import Original
from samestep.scripts.state import ScriptRun


def preparation_data(run: ScriptRun, original: Original, name: str) -> dict[str, Any]:
    """A child unpickles this before it imports the script, and ignores keys that it lacks."""
    return {**original(name), "samestep": _PatchesOnArrival(run.job)}


class _PatchesOnArrival:
    def __init__(self, job: ScriptJob) -> None:
        self._job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return _patch_child, (self._job,)


def _patch_child(job: ScriptJob) -> None:
    if job.ranks == 1:
        run = ScriptRun(job, on_cuda=False)
    else:  # a rank's child is a loader's worker or the like, and must not join the ranks
        run = ScriptRun(dataclasses.replace(job, backend="cpu", ranks=1), on_cuda=False)
        run.backend = Backend()
    install(run, pkgutil.resolve_name("samestep.scripts.table:PATCHES"))  # which lists this module
