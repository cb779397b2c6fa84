"""A comparison's results in words, for the terminal and the page."""

from __future__ import annotations

import math

from samestep.compat_tests.comparing.results import BackendOutcome, Culprit

_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}
_CAUSES = {
    "operation": ("{operation} is wrong on its own inputs", ""),
    "fusion": (
        "the fault shows only when operations are fused",
        "Run one at a time, every call is right, and so is the step.",
    ),
    "program": (
        "the job computes something else",
        "Every call is right on its own inputs, so look for a hook, a patch, or a branch on the "
        "device.",
    ),
    "data": ("the model is given other data", ""),
    "initial weights": ("the initial weights have changed on their way to the device", ""),
    "random numbers": (
        "{operation} draws random numbers of another distribution",
        "The error is the share of the values that are out of place.",
    ),
    "collective": ("the collective {operation} is wrong", ""),
}


def describe(culprit: Culprit) -> list[str]:
    """What is at fault, and then some details. Its file and line are left to the caller."""
    what, hint = _CAUSES[culprit.cause]
    if culprit.cause == "operation" and not culprit.is_one_call:
        what = "{operation} makes another update of gradients that agree"
    module = f", in {culprit.module}" if culprit.module else ""
    error = "unbounded" if culprit.error > 1e300 else f"{culprit.error:.1e}"
    lines = [
        f"On {culprit.backend}, {what.format(operation=culprit.operation)}{module}.",
        f"It is in {_PHASES[culprit.phase]} of step {culprit.step}. The relative error is {error}, "
        f"where {culprit.allowed:.1e} is allowed.",
        hint,
        f"The call is made at {culprit.within}." if culprit.within else "",
    ]
    return list(filter(None, lines))


def details(outcome: BackendOutcome) -> str:
    """What stands beside a row's status."""
    parts = [outcome.error] if outcome.error else []
    if first := outcome.first_difference:
        parts.append(f"first at step {first.step}, in {first.tensor}, by {first.gap:.1e}")
    elif outcome.margin == math.inf and not outcome.culprit:
        parts.append("no gap at all")
    elif outcome.margin and outcome.status == "agrees":
        parts.append(
            f"largest gap {max(outcome.gaps):.1e}, with a margin of {outcome.margin:.2g} times"
        )
    if outcome.findings:
        parts.append(f"{len(outcome.findings)} finding{'s' * (len(outcome.findings) > 1)}")
    if outcome.mends:
        parts.append(f"mended: {', '.join(outcome.mends)}")
    return "; ".join(parts)
