"""Decides whether one backend agrees with the reference."""

from __future__ import annotations

import math
from dataclasses import dataclass

from samestep.compat_tests.comparing import causes
from samestep.compat_tests.comparing.band import Gap
from samestep.compat_tests.comparing.results import BackendOutcome, Difference, RunRecord
from samestep.compat_tests.comparing.runs import Runs
from samestep.compat_tests.comparing.summaries import Summaries
from samestep.processes.child import Lost

#: The runs that the band rests on at first, and before a difference without a culprit counts.
#: Each meets a sign flip or a tie that a sound backend has met with a chance of about a half.
_RUNS = (2, 12)


@dataclass(frozen=True)
class ReferenceRun:
    """`backend` is None if it ran on another machine, whose weights and batches may be unknown."""

    steps: list[Summaries]
    backend: str | None
    shares_start: bool = True


class Undecided(Exception):
    """Says why, and what would settle it."""


class Contest:
    """One backend's run, beside the reference.

    Attributes:
        audit: the last run in which calls were judged.
    """

    def __init__(
        self, runs: Runs, reference: ReferenceRun, steps: list[Summaries], outcome: BackendOutcome
    ) -> None:
        self._runs, self._band, self._reference = runs, runs.band, reference
        self._steps, self._outcome = steps, outcome
        self._audited: dict[str, set[int]] = {}
        self.audit: RunRecord | None = None

    def decide(self) -> None:
        """Fill in the outcome."""
        outcome = self._outcome
        try:
            outcome.status = "differs" if self._differs() else "agrees"
        except Undecided as reason:
            outcome.status, outcome.error = "undecided", str(reason)
        except Lost as error:
            is_fixed = self._band.tolerance is not None
            outcome.status = "differs" if is_fixed else "undecided"
            outcome.error = (
                f"{error}{' To go by a fixed bound, pass --tolerance.' * (not is_fixed)}"
            )
        gaps = list(self._band.gaps(self._steps, self._reference.steps))
        _measure(outcome, gaps)
        if first := next((gap for gap in gaps if gap.share > 1), None):
            sizes = (size / first.summary.scale for size in (first.distance, first.allowed))
            outcome.first_difference = Difference(first.step, first.name, *sizes)

    def _differs(self) -> bool:
        ours, theirs = self._steps, self._reference.steps
        is_same = not any(gap.distance for gap in self._band.gaps(ours, theirs))
        if not is_same and self._search():
            return True
        if step := _first_nan(ours):
            raise Undecided(f"Both runs have NaN from step {step} on. Lower --steps, or the rate.")
        if len(ours) != min(len(theirs), self._runs.request.steps):
            raise Undecided(f"The job made {len(ours)} steps here, and {len(theirs)} there.")
        if self.audit is not None:
            if self.audit.unjudged or not self.audit.judged:
                names = ", ".join(sorted(self.audit.unjudged)) or "any call"
                raise Undecided(
                    f"Rounding moves this job far enough to hide a fault, and the CPU could not "
                    f"repeat {names}. Compare it in float32, or for fewer steps."
                )
            first_wide = min(self._audited[self._outcome.backend])
            if reason := causes.unrepeatable(self._runs, first_wide):  # which widens the band too
                raise Undecided(reason)
            count = len(self._audited[self._outcome.backend])
            self._outcome.notes.append(
                f"Rounding moves this job far, so in {count} of its steps each call was also "
                "judged on its own inputs."
            )
        return False

    def _search(self) -> bool:
        """Whether there is a difference that rounding does not explain. It sets the culprit."""
        band, reference, backend = self._band, self._reference, self._outcome.backend
        for count in _RUNS:
            self._runs.widen_to(count)
            wide = band.wide_steps(self._steps)
            if (first := band.first_outside(self._steps, reference.steps)) is None:
                others = {reference.backend} - {"cpu", None}  # whose faults it would hide too
                return any(self._accuses(str(name), wide) for name in (backend, *others))
            suspect = self._suspect(first)
            steps = {1, max(first.step - 1, 1), first.step} | {n for n in wide if n < first.step}
            if first.summary.role != "initial" and self._accuses(suspect, steps):
                return True
            if first.summary.role == "initial" or band.tolerance is not None:
                break
        assert first is not None
        if self.audit is not None and self.audit.has_other_draws:
            names = ", ".join(sorted(self.audit.unjudged))
            raise Undecided(f"The runs cannot share the random numbers of {names}. Leave that out.")
        if reason := causes.unrepeatable(self._runs, first.step):
            raise Undecided(reason)
        theirs = reference.steps if suspect == backend else self._steps
        self._outcome.culprit = causes.explain(self._runs, suspect, first, self.audit, theirs)
        return True

    def _suspect(self, first: Gap) -> str:
        """The backend that has left the band around the float64 run."""
        band, reference = self._band, self._reference
        if first.summary.role in ("initial", "data") and not reference.shares_start:
            raise Undecided(
                f"In step {first.step}, {first.name} is not the recorded run's. If it is the same "
                "job, copy the record's `start` folder too."
            )
        ours, theirs = (run[: first.step] for run in (self._steps, reference.steps))
        if band.first_outside(ours, band.exact) or not band.first_outside(theirs, band.exact):
            return self._outcome.backend
        if reference.backend is None:
            raise Undecided(
                "This run agrees with float64, and the recorded one does not. If it is the same "
                "job, compare that backend with cpu on its own machine."
            )
        return reference.backend

    def _accuses(self, backend: str, steps: set[int]) -> bool:
        """Whether a call in one of these steps is wrong on its own inputs."""
        done = self._audited.setdefault(backend, set())
        if new := frozenset(steps - done):
            done |= new
            self.audit = self._runs.run(backend, "an audit", audited=new, steps=max(done))
            self._outcome.culprit = self.audit.culprit
        return self._outcome.culprit is not None


def _first_nan(steps: list[Summaries]) -> int | None:
    trained = ("loss", "gradient", "weight")
    numbered = ((n, summary) for n, step in enumerate(steps, 1) for summary in step.values())
    return next((n for n, summary in numbered if summary.has_nan and summary.role in trained), None)


def _others(gap: Gap) -> str:
    return "(the update's size)" if gap.summary.role == "weight" else f"({gap.summary.role})"


def _measure(outcome: BackendOutcome, gaps: list[Gap]) -> None:
    count = gaps[-1].step
    outcome.gaps, outcome.shares = [0.0] * count, [0.0] * count
    for gap in sorted(gaps, key=lambda gap: gap.summary.role != "weight"):  # in the model's order
        index, module = gap.step - 1, gap.summary.module
        outcome.gaps[index] = max(outcome.gaps[index], gap.distance / gap.summary.scale)
        outcome.shares[index] = max(outcome.shares[index], gap.share)
        row = outcome.layers.setdefault(module or _others(gap), [0.0] * count)
        row[index] = max(row[index], gap.share)
    outcome.margin = 1 / max(outcome.shares) if any(outcome.shares) else math.inf
