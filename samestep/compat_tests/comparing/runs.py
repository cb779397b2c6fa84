"""The runs of one comparison: on its backends, and on the CPU for the band."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep.compat_tests.comparing.band import Band
from samestep.compat_tests.comparing.results import RunRecord, RunRequest
from samestep.compat_tests.comparing.workers import Workers
from samestep.processes.child import Lost, interpreter
from samestep.scripts.job import ScriptJob

#: Takes what a run is for and its number of steps, and gives a function to call after each.
Progress = Callable[[str, int], Callable[[], None]]


@dataclass(frozen=True)
class ComparisonOptions:
    """The command's arguments.

    Attributes:
        pythons: interpreters, by the name of a backend or of its vendor.
        record, against: a folder to store the reference in, or that has one.
    """

    job: ScriptJob | str | None
    backends: Sequence[str]
    steps: int
    timeout: float
    pythons: Mapping[str, str] = field(default_factory=dict)
    tolerance: float | None = None
    ranks: int = 1
    record: Path | None = None
    against: Path | None = None
    repro: Path | None = None

    def python_of(self, backend: str) -> str:
        given = self.pythons.get(backend) or self.pythons.get(backend.partition(":")[0])
        return interpreter(given)


class Runs:
    """Makes each run from one request.

    Attributes:
        band: that of the whole job, which grows as it is needed.
        python: the interpreter of the CPU's runs.
    """

    def __init__(
        self, options: ComparisonOptions, request: RunRequest, workers: Workers, progress: Progress
    ) -> None:
        self.options, self.request = options, request
        self._workers, self._progress = workers, progress
        self.band, self.python = Band(options.tolerance), options.python_of(options.backends[0])
        self._in_band = 0

    def run(self, backend: str | None, purpose: str, **changes: Any) -> RunRecord:
        """On a backend, or else on the CPU. One with `changes` raises `Lost` if the job fails."""
        request = dataclasses.replace(self.request, backend=backend or "cpu", **changes)
        python = self.options.python_of(backend) if backend else self.python
        on_step = self._progress(f"{request.backend}: {purpose}", request.steps)
        record = self._workers.run(python, request, on_step)
        if record.error is not None and changes:
            raise Lost(f"The run on {request.backend} for {purpose} failed. {record.error}")
        return record

    def widen(self, band: Band, seeds: range, **changes: Any) -> None:
        """Add runs with other rounding. Seed 0 is the one in float64."""
        for seed in seeds if band.tolerance is None else ():
            if seed:
                band.widen(self.run(None, "perturbed rounding", rounding=seed, **changes).steps)
            else:
                band.exact = self.run(None, "float64", rounding=0, **changes).steps

    def widen_to(self, count: int) -> None:
        """Have `band` rest on so many runs."""
        self.widen(self.band, range(self._in_band, count))
        self._in_band = max(count, self._in_band)
