"""Runs the job on each backend in turn, and gives each its row."""

from __future__ import annotations

import contextlib
import math
import sys
from pathlib import Path

from samestep._errors import SetupError
from samestep.compat_tests.comparing import repro
from samestep.compat_tests.comparing.results import BackendOutcome, RunRecord, RunRequest
from samestep.compat_tests.comparing.runs import ComparisonOptions, Progress, Runs
from samestep.compat_tests.comparing.summaries import Summaries, read_summaries, write_summaries
from samestep.compat_tests.comparing.verdict import Contest, ReferenceRun
from samestep.compat_tests.comparing.workers import Workers
from samestep.processes.child import Lost, interpreter
from samestep.utils.tempdirs import plain_folder

SUMMARIES = "summaries.safetensors"


def compare(options: ComparisonOptions, progress: Progress) -> list[BackendOutcome]:
    """Each backend's outcome. The first that gives numbers is the reference."""
    with plain_folder() as folder, Workers(Path(folder), options.timeout) as workers:
        comparison = _Comparison(options, workers, Path(folder), progress)
        return [*comparison.recorded, *map(comparison.outcome_of, options.backends)]


class _Comparison:
    def __init__(
        self, options: ComparisonOptions, workers: Workers, folder: Path, progress: Progress
    ) -> None:
        self._options, self._workers, self._repro = options, workers, options.repro
        self._reference: ReferenceRun | None = None
        self.recorded: list[BackendOutcome] = []
        start, count = (options.record or folder) / "start", options.steps
        if options.against is not None:
            about, steps = read_summaries(options.against / SUMMARIES)
            has_start = (options.against / "start").is_dir()
            start = options.against / "start" if has_start else start
            self._reference, count = ReferenceRun(steps, None, has_start), min(count, len(steps))
            name, evidence = f"{about['backend']} (recorded)", about["evidence"]
            self.recorded = [BackendOutcome(name, "reference", evidence, True, _losses(steps))]
            self.recorded[0].notes += [f"It has only {count} steps."] * (count < options.steps)
        start.mkdir(parents=True, exist_ok=True)
        request = RunRequest(options.job, "cpu", count, folder, start)
        self._runs = Runs(options, request, workers, progress)

    def outcome_of(self, backend: str) -> BackendOutcome:
        outcome = BackendOutcome(backend, "failed")
        try:
            try:
                record = self._runs.run(backend, "training")
            finally:
                sys.stderr.write(self._workers.output())
            self._fill(outcome, record)
        except Lost as error:
            outcome.status, outcome.error = "failed", str(error)
        except SetupError as error:
            has_own = self._options.python_of(backend) != interpreter(None)
            hint = "" if has_own else f" To use another environment, pass --python {backend}=PATH."
            outcome.status, outcome.error = "unavailable", f"{error}{hint}"
        return outcome

    def _fill(self, outcome: BackendOutcome, record: RunRecord) -> None:
        backend, runs, judged = outcome.backend, self._runs, record
        if record.has_drawn and record.findings:  # which may be of the shared draws
            judged = runs.run(backend, "findings", shares_draws=False)
        outcome.evidence, outcome.mends, outcome.error = record.evidence, record.mends, record.error
        outcome.findings, outcome.notes = judged.findings, judged.notes
        outcome.losses = _losses(record.steps)
        if record.error is not None or (
            record.has_numbers and record.findings and not record.steps
        ):
            outcome.status = "failed" if record.error else "findings"
            self._audit_the_stop(outcome, len(record.steps) + 1)
            return
        if not record.has_numbers:
            outcome.status = "lowers"
        elif not record.steps:
            outcome.status = "undecided"
            outcome.error = "The job made no step of any `torch.optim.Optimizer`."
        elif self._reference is None:
            self._adopt(outcome, record)
        else:
            (contest := Contest(runs, self._reference, record.steps, outcome)).decide()
            self._write_repro(outcome, contest.audit)
        if record.culprit is not None and not (outcome.culprit and outcome.culprit.is_one_call):
            outcome.status, outcome.culprit, outcome.error = "differs", record.culprit, None
        elif outcome.status == "agrees" and (ranks := self._options.ranks) > 1:
            outcome.culprit = runs.run(backend, "collectives", ranks=ranks).culprit
            outcome.status = "differs" if outcome.culprit else "agrees"
        if outcome.findings and outcome.status != "differs":
            outcome.status = "findings"
        if 0 < len(record.steps) < runs.request.steps:
            outcome.notes.append(f"The job ended, or saved a file, after step {len(record.steps)}.")

    def _audit_the_stop(self, outcome: BackendOutcome, step: int) -> None:
        """A wrong result, such as one of another shape, may have led to the error."""
        if self._reference is None or step > len(self._reference.steps):
            return
        with contextlib.suppress(Lost):  # as it is again, if every call is right
            steps = frozenset({1, step})
            audit = self._runs.run(outcome.backend, "an audit", audited=steps, steps=step)
            if audit.culprit is not None:
                outcome.status, outcome.culprit = "differs", audit.culprit
                self._write_repro(outcome, audit)

    def _adopt(self, outcome: BackendOutcome, record: RunRecord) -> None:
        self._reference = ReferenceRun(record.steps, outcome.backend)
        self._runs.python = self._options.python_of(outcome.backend)
        outcome.status, outcome.is_reference = "reference", True
        if (folder := self._options.record) is not None:
            about = {"backend": outcome.backend, "evidence": record.evidence}
            write_summaries(folder / SUMMARIES, about, record.steps)

    def _write_repro(self, outcome: BackendOutcome, audit: RunRecord | None) -> None:
        if self._repro is not None and audit is not None and audit.culprit is not None:
            python, limit = self._options.python_of(audit.culprit.backend), self._options.timeout
            outcome.notes.append(
                repro.write(self._repro, audit.repro, audit.culprit, python, limit)
            )
            self._repro = None  # it is the first backend's


def _losses(steps: list[Summaries]) -> list[float]:
    """NaN for a step that has none that is one finite number."""
    losses = (step.get("loss") for step in steps)
    return [
        float(loss.sketch[0])
        if loss and len(loss.sketch) == 1 and not loss.infinities
        else math.nan
        for loss in losses
    ]
