"""Explains a difference where every call is right on its own inputs."""

from __future__ import annotations

from samestep.compat_tests.comparing.band import Band, Gap
from samestep.compat_tests.comparing.results import Cause, Culprit, Phase, Place, RunRecord
from samestep.compat_tests.comparing.runs import Runs
from samestep.compat_tests.comparing.summaries import Summaries

_DEPTHS = (1000, 3, 2, 1)  # of the modules whose results are kept, from every line to a few blocks


def unrepeatable(runs: Runs, steps: int) -> str | None:
    """Why the job cannot be compared, if it differs even between two runs on the CPU."""
    twins = [runs.run(None, "a repetition", steps=steps).steps for _ in range(2)]
    if (gap := Band().first_outside(*twins)) is None:
        return None
    return (
        f"Two runs of the job on the CPU differ too, first in step {gap.step}, in {gap.name}. "
        "Seed each generator that it makes, and keep the clock out of it."
    )


def explain(
    runs: Runs, backend: str, first: Gap, audit: RunRecord | None, theirs: list[Summaries]
) -> Culprit:
    """`first` is where `backend` leaves the band around `theirs`."""

    def culprit(cause: Cause, gap: Gap, phase: Phase, call: tuple[str | None, Place]) -> Culprit:
        errors = gap.distance / (scale := gap.summary.norm or 1), gap.allowed / scale
        place = call[1]._replace(module=call[1].module or gap.summary.module)
        about = backend, call[0], phase, gap.step
        return Culprit(cause, *about, errors[0], errors[1], **place._asdict())

    role, nowhere = first.summary.role, (None, Place())
    if role in ("initial", "data") or audit is None:
        return culprit(
            "initial weights" if role == "initial" else "data", first, "forward", nowhere
        )
    # The audit runs one call at a time, which leaves a compiler nothing to fuse.
    is_fused = runs.band.first_outside(audit.steps, theirs) is None
    if role in ("state", "weight"):
        update = audit.update_places[first.step - 1]
        return culprit("fusion" if is_fused else "operation", first, "update", update)
    cause: Cause = "fusion" if is_fused else "program"
    for depth in _DEPTHS if is_fused else _DEPTHS[:1]:
        band, changes = Band(runs.options.tolerance), {"steps": first.step, "depth": depth}
        runs.widen(band, range(3), **changes)
        ours, plain = (runs.run(name, "activations", **changes) for name in (backend, None))
        for gap in band.gaps(ours.steps, plain.steps):
            if gap.summary.role == "activation" and gap.share > 1:
                operation, place = ours.activations.get(gap.name, nowhere)
                return culprit(cause, gap, "forward", (operation if place.file else None, place))
    return culprit(cause, first, "backward" if role == "gradient" else "forward", nowhere)
